#include "tools/eval/matching.h"

#include <algorithm>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/parse/reasoning_tags.h"

namespace sfi::eval {
namespace {

bool IsWordByte(char byte) { return absl::ascii_isalnum(byte) || byte == '_' || !absl::ascii_isascii(byte); }

// The words and marks of `text`, each between single spaces. Backslashes go, since Markdown puts them before marks.
std::string Words(const std::string& text) {
  std::string words;
  bool in_word = false;
  for (const char byte : text) {
    if (byte == '\\') continue;
    const bool continues_word = in_word && IsWordByte(byte);
    in_word = IsWordByte(byte);
    if (absl::ascii_isspace(byte)) continue;
    if (!continues_word) words += ' ';
    words += byte == '\'' ? '"' : byte;
  }
  return words + ' ';
}

// Only ASCII letters and digits can make a part longer, since Chinese puts no spaces between words.
bool HoldsParts(const std::string& line, const std::vector<std::string>& parts) {
  const auto joins = [&](size_t at) {
    return at > 0 && at < line.size() && absl::ascii_isalnum(line[at - 1]) && absl::ascii_isalnum(line[at]);
  };
  size_t from = 0;
  for (const std::string& part : parts) {
    size_t at = line.find(part, from);
    while (at != std::string::npos && (joins(at) || joins(at + part.size()))) at = line.find(part, at + 1);
    if (at == std::string::npos) return false;
    from = at + part.size();
  }
  return true;
}

}  // namespace

bool HoldsAnswer(const std::string& output, const std::string& answer, Matching matching) {
  if (matching == Matching::kExact) return absl::StrContains(output, answer);
  if (matching == Matching::kWords) return absl::StrContains(Words(output), Words(answer));
  const std::vector<std::string> lines = absl::StrSplit(absl::AsciiStrToLower(output), '\n');
  const std::vector<std::string> parts = absl::StrSplit(absl::AsciiStrToLower(answer), ' ');
  return std::ranges::any_of(lines, [&](const std::string& line) { return HoldsParts(line, parts); });
}

std::string AfterReasoning(const std::string& text) {
  if (const size_t close = text.find(kThinkTags.close); close != std::string::npos) {
    return text.substr(close + kThinkTags.close.size());
  }
  return text.find(kThinkTags.open) == std::string::npos ? text : "";
}

}  // namespace sfi::eval
