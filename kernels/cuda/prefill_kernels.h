#pragma once

#include <cstdint>

#include "kernels/cuda/prefill_attention.h"

// FlashInfer's kernels. Each instantiation is in a file of its own, since one takes a minute or more to compile.
namespace sfi::cuda {

// Query tokens in a tile of the Hopper kernel.
constexpr int32_t HopperTileTokens(int32_t head_dim) { return head_dim == 64 ? 192 : 128; }
// Its schedule is these columns of num_tiles words each, then each block's first tile, then num_tiles.
enum HopperColumn : uint8_t { kTileIndex, kHead, kFirstToken, kFirstPage, kNumTokens, kLength, kSpan, kHopperColumns };

// Pairs of a query token and a head of its group, in a tile of the portable kernel.
inline constexpr int32_t kPortableTileRows = 64;
// Its schedule is three columns of num_spans + 1 words (first token, first page, length), then three of num_tiles
// words (span, tile index, zero).

template <int kHeadDim>
void RunHopperPrefill(const PrefillShape& shape, const PrefillSchedule& schedule, const PrefillOperands& operands,
                      cudaStream_t stream);
template <int kHeadDim>
void RunPortablePrefill(const PrefillShape& shape, const PrefillSchedule& schedule, const PrefillOperands& operands,
                        cudaStream_t stream);

}  // namespace sfi::cuda
