#pragma once

#include "kernels/cuda/device_views.h"
#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/small_batch_product.cuh"
#include "kernels/cuda/warpgroup.cuh"

// A warpgroup's share of a medium batch's product: 64 of the block's weight rows, with all the tokens. Lines past the
// tokens or the rows are whatever follows them, and their sums are never used.
namespace sfi::cuda::medium_batch {

// A stage has one line of each weight row, and the panels of the input that it meets.
template <typename Element>
inline constexpr int32_t kWeightLineBytes = kElementBits<Element> == 16 ? kLineBytes : kLineBytes / 2;
template <typename Element>
inline constexpr int32_t kStageColumns = 8 * kWeightLineBytes<Element> / kElementBits<Element>;
template <typename Element>
inline constexpr int32_t kStagePanels = kStageColumns<Element> / kPanelColumns<Bf16>;

struct Product : small_batch::Operands {
  int32_t width;  // outputs of a token
  int32_t cluster_blocks;
  int32_t cluster_outputs;
  int32_t lines;           // of a weight row
  int32_t input_lines;     // of a panel of the input: the tokens, padded so that the next panel is aligned
  int32_t weights_offset;  // within a stage, after the input
  int32_t stage_bytes;
  int32_t num_stages;
};

// Which weights a block has.
struct BlockShare {
  int32_t first_output;
  int32_t parts;  // see TileShape
  int32_t first_line;
  int32_t lines;
};

__device__ __forceinline__ int FirstRowOfWarpgroup() {
  return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads * kTileLines, 0);
}

// Quantised weights are widened in registers, where only the rows of a tile can be. So its columns are the tokens.
template <typename Element>
class Sums {
 public:
  __device__ Sums(const Product& product, const BlockShare& share)
      : product_(product), first_row_(FirstRowOfWarpgroup()) {
    const WeightMatrix& weights = product.weights;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + WarpgroupTile::Row(half);
      const int32_t part = Min(row / product.cluster_outputs, share.parts - 1);
      const int32_t own =
          part * product.width + Min(share.first_output + row % product.cluster_outputs, product.width - 1);
      first_scales_[half] =
          kIsInt4<Element> ? own * weights.groups.across : (own >> weights.scales.row_shift) * weights.scales.across;
      if constexpr (kIsInt4<Element>) {
        // No other row shares these, so each would otherwise come from the GPU's memory when it is needed.
        const int32_t end = ScaleIndex((share.first_line + share.lines) * kStageColumns<Element>);
        for (int32_t i = ScaleIndex(share.first_line * kStageColumns<Element>) + Lane() % 4 * 8; i < end; i += 32) {
          PrefetchToL2(weights.groups.values + first_scales_[half] + i);
        }
      }
    }
    LoadScales(share.first_line * kPanels);
  }

  // Lines come in order.
  __device__ void Add(uint32_t stage, int32_t line) {
    const uint32_t row =
        stage + product_.weights_offset + (first_row_ + WarpgroupTile::Row(0)) * kWeightLineBytes<Element>;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const auto usable = [](uint32_t bits) { return kIsInt4<Element> ? bits : WideningFactor(__uint_as_float(bits)); };
      const uint32_t scales[2] = {usable(next_scales_[0]), usable(next_scales_[1])};
      LoadScales(Min(line * kPanels + panel + 1, product_.lines * kPanels - 1));
      uint32_t pairs[WarpgroupTile::kSums / 2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        WidenPanel(row + half * 8 * kWeightLineBytes<Element> + panel * kPanelBytes, scales[half], half, pairs);
      }
      tile_.Pin();
      BeginProducts();
      tile_.AddDotProducts(pairs, stage + panel * product_.input_lines * kLineBytes);
      WaitForProducts();
      tile_.Pin();
    }
  }

  // To sums[token][stride], at the block's rows.
  __device__ void Store(float* sums, int stride) {
#pragma unroll
    for (int i = 0; i < WarpgroupTile::kSums; ++i) {
      sums[tile_.Column(i) * stride + first_row_ + tile_.Row(tile_.Half(i))] = tile_.sums[i];
    }
  }

 private:
  static constexpr int kPanels = kStagePanels<Element>;
  static constexpr int kPanelBytes = kWeightLineBytes<Element> / kPanels;  // of a weight row

  __device__ int32_t ScaleIndex(int32_t column) const {
    return column >> (kIsInt4<Element> ? product_.weights.groups.column_shift : product_.weights.scales.column_shift);
  }

  // A panel ahead of their use. A row's four lanes each load the scale of one step of 16 columns.
  __device__ void LoadScales(int32_t panel) {
    const WeightMatrix& weights = product_.weights;
    const auto* values =
        kIsInt4<Element> ? weights.groups.values : reinterpret_cast<const uint32_t*>(weights.scales.values);
    const int32_t index = ScaleIndex(panel * kPanelColumns<Bf16> + Lane() % 4 * kScaledVectorColumns);
#pragma unroll
    for (int half = 0; half < 2; ++half) next_scales_[half] = __ldg(values + (first_scales_[half] + index));
  }

  // A row's four lanes read the same codes, and each widens one pair of every eight.
  __device__ static void WidenPanel(uint32_t codes, uint32_t own_scale, int half,
                                    uint32_t (&pairs)[WarpgroupTile::kSums / 2]) {
    const uint32_t pair = Lane() % 4;
    const auto scale_of = [own_scale](int step) { return __shfl_sync(kAllLanes, own_scale, step, 4); };
#pragma unroll
    for (int vector = 0; vector < kPanelBytes / 16; ++vector) {
      const auto words = LoadShared<uint4>(codes + vector * 16);
      uint32_t* own = pairs + vector * (kIsInt4<Element> ? 8 : 4) + half;
      if constexpr (kIsInt4<Element>) {
        const Int4Group first = scale_of(2 * vector);
        const Int4Group second = scale_of(2 * vector + 1);
        own[0] = WidenInt4Pair(words.x, pair, first);
        own[2] = WidenInt4Pair(words.y, pair, first);
        own[4] = WidenInt4Pair(words.z, pair, second);
        own[6] = WidenInt4Pair(words.w, pair, second);
      } else {
        const uint32_t factor = scale_of(vector);
        own[0] = WidenFp8Pair(ExtendBytePair({words.x, words.y}, pair), factor);
        own[2] = WidenFp8Pair(ExtendBytePair({words.z, words.w}, pair), factor);
      }
    }
  }

  const Product& product_;
  int first_row_;
  int32_t first_scales_[2];  // of the lane's two rows
  uint32_t next_scales_[2];
  WarpgroupTile tile_{};
};

// Both operands stay in shared memory, and a tile's rows are the tokens.
template <>
class Sums<Bf16> {
 public:
  __device__ Sums(const Product& product, const BlockShare& /*share*/)
      : product_(product), first_row_(FirstRowOfWarpgroup()) {}

  __device__ void Add(uint32_t stage, int32_t /*line*/) {
    BeginProducts();
    tile_.AddDotProducts(stage, stage + product_.weights_offset + first_row_ * kLineBytes, /*keeps=*/true);
    WaitForProducts();
  }

  __device__ void Store(float* sums, int stride) {
    tile_.Pin();
#pragma unroll
    for (int i = 0; i < WarpgroupTile::kSums; i += 2) {
      float* target = sums + first_row_ + tile_.Row(tile_.Half(i)) * stride + tile_.Column(i);
      *reinterpret_cast<float2*>(target) = {tile_.sums[i], tile_.sums[i + 1]};
    }
  }

 private:
  const Product& product_;
  int first_row_;
  WarpgroupTile tile_{};
};

}  // namespace sfi::cuda::medium_batch
