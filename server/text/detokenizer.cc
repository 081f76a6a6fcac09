#include "server/text/detokenizer.h"

#include <string_view>
#include <utility>

#include "server/text/utf8.h"

namespace sfi {

Detokenizer::Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens, bool continues_text)
    : tokenizer_(&tokenizer),
      skip_special_tokens_(skip_special_tokens),
      strip_next_space_(tokenizer.strips_leading_space() && !continues_text) {}

std::string Detokenizer::Push(int32_t id) {
  if (skip_special_tokens_ && tokenizer_->IsSpecial(id)) return "";
  std::string_view bytes = tokenizer_->TokenBytes(id);
  if (bytes.empty()) return "";
  if (std::exchange(strip_next_space_, false) && bytes.front() == ' ') bytes.remove_prefix(1);

  unfinished_ += bytes;
  const size_t whole = unfinished_.size() - UnfinishedUtf8Suffix(unfinished_);
  std::string text = ReplaceInvalidUtf8(std::string_view{unfinished_}.substr(0, whole));
  unfinished_.erase(0, whole);
  return text;
}

std::string Detokenizer::Finish() { return ReplaceInvalidUtf8(std::exchange(unfinished_, {})); }

}  // namespace sfi
