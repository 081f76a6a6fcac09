#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/text/bpe/added_tokens.h"
#include "server/text/bpe/model.h"
#include "server/text/bpe/regex.h"
#include "server/text/segment_cache.h"

namespace sfi::bpe {

inline constexpr const char* kSpaceMark = "\u2581";  // how SentencePiece spells a space

// The steps that normalizers and pre-tokenizers are made of. Each turns one piece of text into others.
struct Nfc {};

struct Replace {
  std::string from;
  std::string to;
};

struct Prepend {
  std::string prefix;
  bool unless_present = false;
  bool at_text_start_only = false;
};

struct Split {
  // The pieces that are passed on. A gap is the text between two matches.
  enum class Pieces : uint8_t { kBoth, kMatches, kGaps, kGapWithNextMatch, kMatchWithNextGap };

  Regex regex;
  Pieces pieces = Pieces::kBoth;
};

using Rewrite = std::variant<Nfc, Replace, Prepend>;
using Step = std::variant<Rewrite, Split>;

// What a tokenizer.json describes, in the order that text passes through it.
struct Pipeline {
  std::string Normalize(std::string_view text, bool at_text_start) const;

  // Appends the ids of valid UTF-8. `source` and `segments` are as in Tokenizer::Encode.
  absl::Status Encode(std::string_view text, const TracedText* source, ScopedSegments segments,
                      std::vector<int32_t>& ids) const;

  AddedTokens raw_added_tokens;
  std::vector<Rewrite> normalizer;
  AddedTokens normalized_added_tokens;
  std::vector<Step> pre_tokenizer;
  Model model;
  std::vector<int32_t> leading_ids;  // what the post-processor puts around a text
  std::vector<int32_t> trailing_ids;

  struct Token {
    std::string bytes;
    bool special = false;
  };
  std::vector<Token> tokens;  // by id
  absl::flat_hash_map<std::string, int32_t> added_ids;
  bool strips_leading_space = false;
};

// `chat_template` is as in Tokenizer::Load.
absl::StatusOr<Pipeline> ParseTokenizerJson(std::string_view text, std::string_view chat_template);

}  // namespace sfi::bpe
