#pragma once

#include <cstdint>

// The constants of the trail, which docs/algorithm.md describes with the echo pages.
namespace sfi {

inline constexpr int32_t kTrailTokens = 32;  // the latest tokens, each of which ends a phrase
inline constexpr int32_t kPhraseTokens = 3;
inline constexpr int32_t kRareOccurrences = 2;  // a phrase with more tells nothing of where the model reads
inline constexpr int32_t kPagesPerOccurrence = 3;

}  // namespace sfi
