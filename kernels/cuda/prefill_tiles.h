#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cuda/prefill_attention.h"

// The lists of work that FlashInfer's kernels read. A tile is some queries and all the context that they see.
namespace sfi::cuda {

// Query tokens in a tile of the Hopper kernel.
constexpr int32_t HopperTileTokens(int32_t head_dim) { return head_dim == 64 ? 192 : 128; }
// Its list is these columns of num_tiles words each, then each block's first tile, then num_tiles.
enum HopperColumn : uint8_t { kTileIndex, kHead, kFirstToken, kFirstPage, kNumTokens, kLength, kSpan, kHopperColumns };

// Pairs of a query token and a head of its group, in a tile of the portable kernel.
constexpr int32_t PortableTileRows(int32_t head_dim) { return head_dim > 256 ? 32 : 64; }
// Its list is three columns of num_spans + 1 words (first token, first page, length), then three of num_tiles words
// (span, tile index, zero).

// Queries in a tile, of either kernel.
int32_t TileRows(const PrefillShape& shape);
// Of a span with this many tokens, over all heads.
int32_t CountTiles(const PrefillShape& shape, int32_t tokens);

// Appends one launch's list to `words`.
PrefillPass ListTiles(const PrefillShape& shape, std::span<const PrefillSpan> spans, bool causal,
                      std::vector<int32_t>& words);

}  // namespace sfi::cuda
