#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/utf8.h"

namespace sfi {

// `text` without the characters at its start, or its end, whose code points satisfy `drop`.
template <typename Predicate>
std::string_view DropLeading(std::string_view text, Predicate drop) {
  for (size_t end = 0; !text.empty() && drop(NextCodePoint(text, end)); end = 0) text.remove_prefix(end);
  return text;
}

template <typename Predicate>
std::string_view DropTrailing(std::string_view text, Predicate drop) {
  for (size_t start = text.size(); !text.empty() && drop(PreviousCodePoint(text, start));) text = text.substr(0, start);
  return text;
}

// Unicode's White_Space property.
bool IsWhiteSpace(int32_t code_point);

// The file's text, without a byte-order mark. NotFound if it does not exist.
absl::StatusOr<std::string> ReadTextFile(const std::filesystem::path& path);

}  // namespace sfi
