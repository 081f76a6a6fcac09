#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/prefill_attention.h"

// Split-KV for prefill. A short chunk has too few tiles to fill the GPU, and each would walk the whole context. So its
// prefix, the whole pages before it, is cut into pieces that run side by side, and the results are merged.
//
// A piece needs no mask, so the query heads of a group become rows of one head and share their tiles. The rows of a
// piece are [token][head of the group], and each is [KV head][head_dim].
namespace sfi::cuda {

// A wave is as many tiles as run at once. This bounds the pieces' scratch.
inline constexpr int32_t kMostPieceWaves = 8;

struct SplitChunk {
  int32_t first_token;  // in the batch
  int32_t num_tokens;
  int32_t first_row;  // of its first piece; the others follow
  int32_t num_pieces;
};

struct SplitSpans {
  std::vector<PrefillSpan> chunks;  // all of them, without the prefixes that were split
  std::vector<PrefillSpan> pieces;  // their tokens are rows
  std::vector<SplitChunk> splits;
};

// How the kernel sees the pieces.
inline PrefillShape PieceShape(const PrefillShape& shape) {
  return {shape.kernel, shape.layout.num_kv_heads, shape.layout, shape.head_pages};
}

// Splits the long prefixes if that is estimated to be quicker, and otherwise none.
SplitSpans SplitPrefixes(const PrefillShape& shape, std::span<const PrefillSpan> spans, int32_t wave_tiles);

}  // namespace sfi::cuda
