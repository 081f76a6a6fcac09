#pragma once

#include "kernels/cuda/device_views.h"
#include "kernels/cuda/small_batch_product.cuh"
#include "kernels/cuda/widening_tile.cuh"

// A warpgroup's share of a medium batch's product: 64 of the block's weight rows, with all the tokens. Lines past the
// tokens or the rows are whatever follows them, and their sums are never used.
namespace sfi::cuda::medium_batch {

inline constexpr int kWarpgroups = 3;  // each multiplies a tile of the rows
inline constexpr int kMaxRows = kWarpgroups * kTileLines;
inline constexpr int kSumStride = kMaxRows + 8;  // clear of bank conflicts

// A stage has one line of each weight row, the panels of the input that it meets, and any LineScales.
template <typename Element>
inline constexpr int32_t kWeightLineBytes = kIsQuantized<Element> ? kCodeLineBytes<Element> : kLineBytes;
template <typename Element>
inline constexpr int32_t kStageColumns = 8 * kWeightLineBytes<Element> / kElementBits<Element>;
template <typename Element>
inline constexpr int32_t kStagePanels = kStageColumns<Element> / kPanelColumns<Bf16>;

struct Product : small_batch::Operands {
  small_batch::Ending ending;
  int32_t width;  // outputs of a token
  int32_t cluster_blocks;
  int32_t cluster_outputs;
  int32_t cluster_rows;
  int32_t ring_bytes;
  LineRing ring;
};

// For up to kTokens tokens.
template <typename Element, int kTokens>
class Sums {
 public:
  __device__ explicit Sums(int first_row)
      : first_row_(first_row), tile_(first_row + WarpgroupTile::Row(0), first_row + WarpgroupTile::Row(1)) {}

  __device__ __forceinline__ void Add(const Product& product, uint32_t stages, LineRing::Barriers& barriers,
                                      int32_t lines) {
    RingPlace at;
    if (LineScales<Element>::Slots(product.weights) == 1) {
      tile_.template Add<true, false>(product.weights, product.ring, stages, barriers, lines, at);
    } else {
      tile_.template Add<false, false>(product.weights, product.ring, stages, barriers, lines, at);
    }
  }

  // To sums[token][kSumStride], at the block's rows.
  __device__ __forceinline__ void Store(float* sums) const {
#pragma unroll
    for (int i = 0; i < kTokens / 2; ++i) {
      const int row = first_row_ + WarpgroupTile::Row(WarpgroupTile::Half(i));
      sums[WarpgroupTile::Column(i) * kSumStride + row] = tile_.sums[i];
    }
  }

 private:
  int first_row_;
  WideningTile<Element, kMaxRows, kTokens, /*kOverlaps=*/kTokens <= 32> tile_;
};

// Both operands stay in shared memory, and a tile's rows are the tokens.
template <>
class Sums<Bf16, kTileLines> {
 public:
  __device__ explicit Sums(int first_row) : first_row_(first_row) {}

  __device__ __forceinline__ void Add(const Product& product, uint32_t stages, LineRing::Barriers& barriers,
                                      int32_t lines) {
    const LineRing& ring = product.ring;
    for (RingPlace at; lines > 0; --lines, at.Advance(ring.num_stages)) {
      const uint32_t stage = stages + at.stage * ring.stage_bytes;
      barriers.filled[at.stage].Wait(at.parity);
      BeginProducts();
      tile_.AddDotProducts(stage, stage + ring.weights_offset + first_row_ * kLineBytes, /*keeps=*/true);
      WaitForProducts();
      if (Lane() == 0) barriers.emptied[at.stage].Arrive();
    }
    tile_.Pin();
  }

  __device__ __forceinline__ void Store(float* sums) const {
#pragma unroll
    for (int i = 0; i < WarpgroupTile::kSums; i += 2) {
      float* target = sums + first_row_ + tile_.Row(tile_.Half(i)) * kSumStride + tile_.Column(i);
      *reinterpret_cast<float2*>(target) = {tile_.sums[i], tile_.sums[i + 1]};
    }
  }

 private:
  int first_row_;
  WarpgroupTile tile_{};
};

}  // namespace sfi::cuda::medium_batch
