#pragma once

#include <cstdint>
#include <string>

#include "server/text/tokenizer.h"

namespace sfi {

// Turns one stream of tokens into text. Every piece is valid UTF-8, and the pieces join to Tokenizer::Decode's result.
class Detokenizer {
 public:
  // `tokenizer` must outlive this. Set `continues_text` if the tokens carry on a plain prompt: a space at their start
  // is then kept even where Tokenizer::strips_leading_space().
  Detokenizer(const Tokenizer& tokenizer, bool skip_special_tokens, bool continues_text = false);

  // The text that this token completes; empty while a character is unfinished.
  std::string Push(int32_t id);

  // Ends the stream. A character left unfinished becomes U+FFFD.
  std::string Finish();

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_tokens_;
  bool strip_next_space_;
  std::string unfinished_;  // at most three bytes
};

}  // namespace sfi
