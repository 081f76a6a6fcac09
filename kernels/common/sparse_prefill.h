#pragma once

#include <cstdint>

#include "kernels/common/policy.h"

// Which queries of a prompt are sparse, and how much they read. docs/sparse-prefill.md defines the method.
namespace sfi {

// A query block begins at a multiple of this. The last query of each of its pages is a probe.
inline constexpr int32_t kQueryBlockTokens = 128;
inline constexpr int32_t kQueryBlockPages = kQueryBlockTokens / kPageTokens;
// Whatever the probes find, a block reads the context's first pages, those just before it, and its own.
inline constexpr int32_t kSinkPages = 1;
inline constexpr int32_t kLocalPages = 16;

// Consecutive query blocks that choose their pages: those of the positions [begin, end).
struct SparseBlocks {
  int32_t begin = 0;
  int32_t end = 0;
  float share = 1;
  int32_t least_pages = 0;

  SFI_HOST_DEVICE constexpr int32_t count() const { return (end - begin) / kQueryBlockTokens; }
  SFI_HOST_DEVICE constexpr int32_t PagesBefore(int32_t block) const {
    return begin / kPageTokens + block * kQueryBlockPages;
  }
  // Of the pages before the block. It never falls from one block to the next.
  SFI_HOST_DEVICE constexpr int32_t PagesRead(int32_t block) const {
    const int32_t before = PagesBefore(block);
    const float wanted = share * static_cast<float>(before);
    const auto whole = static_cast<int32_t>(wanted);
    return Max(static_cast<float>(whole) < wanted ? whole + 1 : whole, least_pages);
  }
  // The pages from kSinkPages up to here compete for NumChosen places.
  SFI_HOST_DEVICE constexpr int32_t CandidatesEnd(int32_t block) const { return PagesBefore(block) - kLocalPages; }
  SFI_HOST_DEVICE constexpr int32_t NumChosen(int32_t block) const {
    return PagesRead(block) - kSinkPages - kLocalPages;
  }
};

// Those that lie wholly in the chunk [begin, end) of a prefill. The chunk's other queries are dense.
constexpr SparseBlocks SparseBlocksOf(const Policy& policy, int32_t prompt_length, int32_t begin, int32_t end) {
  const int32_t least_pages = Max(PagesFor(policy.prefill_floor), kSinkPages + kLocalPages);
  const int32_t first = RoundUp(Max(begin, least_pages * kPageTokens + 1), kQueryBlockTokens);
  const int32_t last = Min(end, prompt_length - policy.prefill_tail) / kQueryBlockTokens * kQueryBlockTokens;
  if (!policy.PrefillsSparsely() || last <= first) return {begin, begin};
  return {first, last, policy.prefill_share, least_pages};
}

// Otherwise the prompt is too short, or the policy does not ask, and its KV is exact.
constexpr bool HasSparseBlocks(const Policy& policy, int32_t prompt_length) {
  return SparseBlocksOf(policy, prompt_length, 0, prompt_length).count() > 0;
}

}  // namespace sfi
