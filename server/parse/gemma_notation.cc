#include "server/parse/gemma_notation.h"

#include <algorithm>
#include <array>
#include <utility>

#include "server/parse/call_syntax.h"
#include "server/parse/cursor.h"

namespace sfi {
namespace {

bool HoldsAny(std::string_view text, std::string_view bytes) {
  return text.find_first_of(bytes) != std::string_view::npos;
}

void Write(std::string_view text, JsonRepairer& json) {
  for (const char byte : text) json.Push(byte);
}

void WriteKey(std::string_view key, JsonRepairer& json) {
  key = Trimmed(key);
  // "a:1 b" is two members that lack their comma.
  if (key.empty() || HoldsAny(key, "\n") || (HoldsAny(key, ":") && HoldsAny(key, " \t"))) return json.Break();
  Write(JsonString(key) + ":", json);
}

// A word or a path, which can be no number and no literal.
bool IsUnquotedString(std::string_view text) {
  constexpr std::array kLiterals = {"true", "false", "null", "none"};
  return (absl::ascii_isalpha(text.front()) || text.front() == '/') && !HoldsAny(text, ":\n") &&
         std::ranges::count(kLiterals, absl::AsciiStrToLower(std::string(text))) == 0;
}

}  // namespace

void GemmaTranslator::Push(char byte, JsonRepairer& json) {
  if (in_string_) return PushInString(byte, json);
  if (json.in_string()) return json.Push(byte);
  if (!Continues(kGemmaQuote, quote_, byte)) return quote_.empty() ? PushBetweenStrings(byte, json) : json.Break();
  quote_ += byte;
  if (quote_ != kGemmaQuote) return;
  quote_.clear();
  BeginValue(json);
  json.Push('"');
  in_string_ = true;
}

void GemmaTranslator::PushInString(char byte, JsonRepairer& json) {
  std::string text = Continues(kGemmaQuote, quote_, byte) ? "" : std::exchange(quote_, {});
  (Continues(kGemmaQuote, quote_, byte) ? quote_ : text) += byte;
  std::string escaped;
  AppendEscaped(text, escaped);
  Write(escaped, json);
  if (quote_ != kGemmaQuote) return;
  quote_.clear();
  json.Push('"');
  in_string_ = false;
}

void GemmaTranslator::PushBetweenStrings(char byte, JsonRepairer& json) {
  if (byte == ',' || byte == '}' || (byte == ']' && !json.expects_key())) {
    if (!bare_.empty()) EndBareValue(json);
    json.Push(byte);
  } else if (byte == '{' || (HoldsAny({&byte, 1}, "[\"'") && MayBeginValue(json)) ||
             (bare_.empty() && HoldsAny({&byte, 1}, ":\"'"))) {
    BeginValue(json);
    json.Push(byte);
  } else if (!bare_.empty() || !IsSpace(byte)) {
    bare_ += byte;
  }
}

bool GemmaTranslator::MayBeginValue(const JsonRepairer& json) const {
  return json.expects_key() ? Trimmed(bare_).ends_with(':') : bare_.empty();
}

// A quote or a bracket shows which colon ends the key, so this key may hold others.
void GemmaTranslator::BeginValue(JsonRepairer& json) {
  if (bare_.empty()) return;
  if (!MayBeginValue(json)) return json.Break();
  WriteKey(std::string_view{bare_}.substr(0, bare_.rfind(':')), json);
  bare_.clear();
}

void GemmaTranslator::EndBareValue(JsonRepairer& json) {
  const std::string bare = std::exchange(bare_, {});
  std::string_view value = bare;
  if (json.expects_key()) {
    const size_t colon = value.find(':');
    if (colon == std::string_view::npos) return json.Break();
    WriteKey(value.substr(0, colon), json);
    value.remove_prefix(colon + 1);
  }
  value = Trimmed(value);
  if (value.empty() || HoldsAny(value, "\"'[]")) return json.Break();
  const bool is_string = IsUnquotedString(value);
  repaired_ |= is_string;
  Write(is_string ? JsonString(value) : std::string(value), json);
}

}  // namespace sfi
