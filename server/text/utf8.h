#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace sfi {

bool IsValidUtf8(std::string_view bytes);

// InvalidArgument, naming `what` and the offset of the first bad byte, unless `bytes` is UTF-8.
absl::Status ValidateUtf8(std::string_view bytes, std::string_view what);

// Puts U+FFFD for each maximal run of bytes that starts a character without finishing it, as Python and Rust do.
std::string ReplaceInvalidUtf8(std::string_view bytes);

// How many bytes at the end begin a character that later bytes could finish: 0 to 3.
size_t UnfinishedUtf8Suffix(std::string_view bytes);

inline constexpr int32_t kNotACharacter = -1;

// The code point, or kNotACharacter, that starts at `offset` (< size) or ends there (> 0). Moves `offset` over it.
int32_t NextCodePoint(std::string_view bytes, size_t& offset);
int32_t PreviousCodePoint(std::string_view bytes, size_t& offset);

void AppendCodePoint(int32_t code_point, std::string& text);

}  // namespace sfi
