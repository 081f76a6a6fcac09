#include "server/text/utf8.h"

#include <unicode/utf8.h>

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace sfi {
namespace {

constexpr size_t kMaxCharacterBytes = 4;

const uint8_t* Unsigned(std::string_view bytes) { return reinterpret_cast<const uint8_t*>(bytes.data()); }

size_t ValidPrefix(std::string_view bytes) {
  for (size_t offset = 0; offset < bytes.size();) {
    const size_t start = offset;
    if (NextCodePoint(bytes, offset) == kNotACharacter) return start;
  }
  return bytes.size();
}

}  // namespace

bool IsValidUtf8(std::string_view bytes) { return ValidPrefix(bytes) == bytes.size(); }

absl::Status ValidateUtf8(std::string_view bytes, std::string_view what) {
  const size_t valid = ValidPrefix(bytes);
  if (valid == bytes.size()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(std::string(what), " is not valid UTF-8 at byte ", valid));
}

std::string ReplaceInvalidUtf8(std::string_view bytes) {
  std::string text;
  text.reserve(bytes.size());
  for (size_t offset = 0; offset < bytes.size();) {
    const int32_t code_point = NextCodePoint(bytes, offset);
    AppendCodePoint(code_point == kNotACharacter ? 0xFFFD : code_point, text);
  }
  return text;
}

size_t UnfinishedUtf8Suffix(std::string_view bytes) {
  for (size_t length = 1; length < kMaxCharacterBytes && length <= bytes.size(); ++length) {
    size_t offset = bytes.size() - length;
    if (!U8_IS_LEAD(bytes[offset])) continue;
    const bool broken = NextCodePoint(bytes, offset) == kNotACharacter;
    return broken && offset == bytes.size() ? length : 0;
  }
  return 0;
}

// ICU's macros count in 32 bits, so they get a window of one character.
int32_t NextCodePoint(std::string_view bytes, size_t& offset) {
  const uint8_t* window = Unsigned(bytes) + offset;
  const auto length = static_cast<int32_t>(std::min(kMaxCharacterBytes, bytes.size() - offset));
  int32_t used = 0;
  UChar32 code_point = 0;
  U8_NEXT(window, used, length, code_point);  // NOLINT(bugprone-inc-dec-in-conditions): inside ICU's macro
  offset += used;
  return code_point < 0 ? kNotACharacter : code_point;
}

int32_t PreviousCodePoint(std::string_view bytes, size_t& offset) {
  auto left = static_cast<int32_t>(std::min(kMaxCharacterBytes, offset));
  offset -= left;
  const uint8_t* window = Unsigned(bytes) + offset;
  UChar32 code_point = 0;
  U8_PREV(window, 0, left, code_point);
  offset += left;
  return code_point < 0 ? kNotACharacter : code_point;
}

void AppendCodePoint(int32_t code_point, std::string& text) {
  std::array<char, kMaxCharacterBytes> bytes{};
  size_t length = 0;
  U8_APPEND_UNSAFE(bytes, length, code_point);
  text.append(bytes.data(), length);
}

}  // namespace sfi
