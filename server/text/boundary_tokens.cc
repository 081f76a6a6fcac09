#include "server/text/boundary_tokens.h"

#include <unicode/uchar.h>

#include "server/text/text_util.h"
#include "server/text/utf8.h"

namespace sfi {
namespace {

// Any quotation mark but those that only open: “ opens in English, and closes in German.
bool IsSpaceOrClosingQuote(int32_t code_point) {
  return IsWhiteSpace(code_point) ||
         (u_hasBinaryProperty(code_point, UCHAR_QUOTATION_MARK) != 0 && u_charType(code_point) != U_START_PUNCTUATION);
}

}  // namespace

bool IsBoundaryText(std::string_view bytes) {
  if (bytes.find('\n') != std::string_view::npos) return true;
  bytes = DropTrailing(bytes, IsSpaceOrClosingQuote);
  if (bytes.empty()) return false;
  size_t end = bytes.size();
  const int32_t last = PreviousCodePoint(bytes, end);
  return last == ';' || u_hasBinaryProperty(last, UCHAR_S_TERM) != 0;
}

std::vector<int32_t> BoundaryTokens(const Tokenizer& tokenizer) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (IsBoundaryText(tokenizer.TokenBytes(id))) ids.push_back(id);
  }
  return ids;
}

}  // namespace sfi
