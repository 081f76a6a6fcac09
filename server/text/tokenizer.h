#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/text/segment_cache.h"
#include "server/text/traced_text.h"

namespace sfi {

// A BPE tokenizer from an unchanged Hugging Face tokenizer.json. Immutable: any number of threads may share one.
class Tokenizer {
 public:
  // Reads tokenizer.json in `model_dir`; NotFound if there is none. A feature that is not supported is refused by name.
  // An added token such as <|im_start|> that the source `chat_template` spells is kept from callers as a special one
  // is.
  static absl::StatusOr<Tokenizer> Load(const std::filesystem::path& model_dir, std::string_view chat_template = {});
  static absl::StatusOr<Tokenizer> FromJson(std::string_view tokenizer_json, std::string_view chat_template = {});

  // `add_special_tokens` adds what the post-processor asks for, such as a BOS token. Leave it off for a rendered chat
  // template, which writes its own. InvalidArgument if the text is not UTF-8.
  // Without a `source`, every added token that the text spells is recognised. With one, `text` is a view into it, and
  // a token's spelling stays text unless the origins of all its bytes allow the token. `segments` only save time.
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool add_special_tokens,
                                              const TracedText* source = nullptr, ScopedSegments segments = {}) const;

  // Always valid UTF-8: bytes that form no character become U+FFFD.
  std::string Decode(std::span<const int32_t> ids, bool skip_special_tokens) const;

  // One past the largest id. A model's padded vocabulary may be larger: an id without a token has no bytes.
  int32_t size() const;

  // What the token decodes to, which may be part of a character. Lives as long as the tokenizer or a copy of it.
  std::string_view TokenBytes(int32_t id) const;
  bool IsSpecial(int32_t id) const;

  // The added token with this text, such as "<|im_end|>", or else the ordinary token with these bytes.
  std::optional<int32_t> FindToken(std::string_view text) const;

  // SentencePiece vocabularies put a space before the text, and decoding takes it off again.
  bool strips_leading_space() const;

 private:
  struct Impl;
  explicit Tokenizer(std::shared_ptr<const Impl> impl);

  std::shared_ptr<const Impl> impl_;
};

}  // namespace sfi
