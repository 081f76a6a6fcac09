#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "server/core/served_model.h"

namespace sfi {

inline constexpr int32_t kToyBos = 256;  // "<s>"; the ids below it are bytes
inline constexpr int32_t kToyEos = 257;  // "</s>"
inline constexpr int32_t kToyVocabulary = 2000;
inline constexpr int32_t kToyContext = 100;

// Its tokenizer adds a BOS, and so does its template, which then writes the variable `tag` and the messages' content.
ServedModel ToyModel();

inline std::vector<int32_t> ByteTokens(std::string_view text) {
  std::vector<int32_t> tokens;
  for (const char byte : text) tokens.push_back(static_cast<unsigned char>(byte));
  return tokens;
}

}  // namespace sfi
