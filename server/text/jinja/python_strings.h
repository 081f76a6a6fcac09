#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Python's string operations, on valid UTF-8.
namespace sfi::jinja {

bool IsSpace(int32_t code_point);
std::string_view StripLeft(std::string_view text);
std::string_view StripRight(std::string_view text);

int64_t CountCharacters(std::string_view text);

// The byte offset of the character with this index, or the text's size if it has fewer.
size_t OffsetOfCharacter(std::string_view text, int64_t index);

// The first `needle` at or after `from`, or npos, in linear time.
size_t FindText(std::string_view text, std::string_view needle, size_t from = 0);

std::string Upper(std::string_view text);
std::string Lower(std::string_view text);

}  // namespace sfi::jinja
