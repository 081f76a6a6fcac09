#include "server/text/jinja/python_strings.h"

#include <unicode/locid.h>
#include <unicode/unistr.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <cstring>

#include "server/text/text_util.h"

namespace sfi::jinja {
namespace {

std::string MapCase(std::string_view text, icu::UnicodeString& (icu::UnicodeString::*map)(const icu::Locale&)) {
  icu::UnicodeString wide = icu::UnicodeString::fromUTF8({text.data(), static_cast<int32_t>(text.size())});
  std::string mapped;
  (wide.*map)(icu::Locale::getRoot()).toUTF8String(mapped);
  return mapped;
}

}  // namespace

// Python adds the four information separators to White_Space.
bool IsSpace(int32_t code_point) { return IsWhiteSpace(code_point) || (code_point >= 0x1C && code_point <= 0x1F); }

std::string_view StripLeft(std::string_view text) { return DropLeading(text, IsSpace); }
std::string_view StripRight(std::string_view text) { return DropTrailing(text, IsSpace); }

int64_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return !U8_IS_TRAIL(byte); });
}

size_t OffsetOfCharacter(std::string_view text, int64_t index) {
  size_t offset = 0;
  for (; index > 0 && offset < text.size(); --index) NextCodePoint(text, offset);
  return offset;
}

size_t FindText(std::string_view text, std::string_view needle, size_t from) {
  if (from > text.size()) return std::string_view::npos;
  if (needle.empty()) return from;
  const void* found = memmem(text.data() + from, text.size() - from, needle.data(), needle.size());
  return found == nullptr ? std::string_view::npos : static_cast<const char*>(found) - text.data();
}

std::string Upper(std::string_view text) { return MapCase(text, &icu::UnicodeString::toUpper); }
std::string Lower(std::string_view text) { return MapCase(text, &icu::UnicodeString::toLower); }

}  // namespace sfi::jinja
