#pragma once

#include "kernels/cuda/line_ring.cuh"

namespace sfi::cuda {

// WideningTile for a single warp's 16 rows and up to 16 tokens. Each lane widens only codes that it has loaded itself,
// which takes half the instructions. The input's lines are laid out by TileOffset.
template <typename Element, int kRows>
class WarpTile {
 public:
  __device__ WarpTile(int upper_row, int lower_row) : row_(upper_row), distance_(lower_row - upper_row) {}

  // The sums past kTokens stay zero.
  template <bool kOneSlot, int kTokens>
  __device__ __forceinline__ void Add(const WeightMatrix& weights, const LineRing& ring, uint32_t stages,
                                      LineRing::Barriers& barriers, RingPlace& at) {
    // A lane has 32 columns. Half of the lanes take the second 16 first, which keeps the input clear of bank conflicts.
    const uint32_t quad = Lane() % 4;
    const uint32_t first_run = quad * 2 + quad / 2;
    const uint32_t codes = Kept(stages + ring.weights_offset + (CodeLineOffset<Element>(row_) ^ first_run * kRunBytes));
    const uint32_t scales = Kept(stages + ring.scales_offset + row_ * 4);
    const uint32_t input = Kept(stages + quad / 2 * ring.panel_bytes + TileOffset(Lane() / 4, first_run % 4 * 2));
#pragma unroll 1
    for (int32_t line = 0; line < ring.lines; ++line, at.Advance(ring.num_stages)) {
      const uint32_t stage = at.stage * ring.stage_bytes;
      barriers.filled[at.stage].Wait(at.parity);
      const auto load_scale = [&](int row, uint32_t run) {
        const uint32_t slot = kOneSlot ? 0 : run * kScaledVectorColumns >> LineScales<Element>::ColumnShift(weights);
        return LoadShared<uint32_t>(scales + stage + (slot * kRows + row * distance_) * 4);
      };
      const uint32_t line_scales[2] = {load_scale(0, 0), load_scale(1, 0)};
      float line_sums[kTokens / 8][4] = {};
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        uint4 widened[2][2];  // [row][eight columns]
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          WidenRun<kOneSlot>((codes + stage + row * distance_ * kCodeLineBytes<Element>)^half* kRunBytes,
                             kOneSlot ? line_scales[row] : load_scale(row, first_run ^ half), widened[row]);
        }
#pragma unroll
        for (uint32_t i = 0; i < kTokens / 4; ++i) {
          MultiplyAddVectors(line_sums[i / 2], widened[0][i % 2], widened[1][i % 2],
                             LoadShared<uint4>(((input + stage) ^ (half * 2 + i % 2) * 16) + i / 2 * 8 * kLineBytes));
        }
      }
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        sums[i] += line_sums[i / 4][i % 4] * (kOneSlot ? SumFactor(line_scales[i % 4 / 2]) : 1);
      }
      __syncwarp();
      if (Lane() == 0) barriers.emptied[at.stage].Arrive();
    }
  }

  float sums[8] = {};

 private:
  static constexpr uint32_t kRunBytes = kScaledVectorColumns * kElementBits<Element> / 8;

  // With kOneSlot the scale is left for SumFactor.
  template <bool kOneSlot>
  __device__ __forceinline__ static void WidenRun(uint32_t address, uint32_t scale, uint4 (&widened)[2]) {
    if constexpr (kIsInt4<Element>) {
      const auto words = LoadShared<uint2>(address);
      const auto widen = [scale](uint32_t word) { return kOneSlot ? CentreInt4(word, scale) : WidenInt4(word, scale); };
      widened[0] = widen(words.x);
      widened[1] = widen(words.y);
    } else {
      const auto words = LoadShared<uint4>(address);
      const auto widen = [scale](uint2 codes) {
        return kOneSlot ? PlaceWeights(codes) : WidenWeights(codes, WideningFactor(__uint_as_float(scale)));
      };
      widened[0] = widen({words.x, words.y});
      widened[1] = widen({words.z, words.w});
    }
  }

  __device__ __forceinline__ static float SumFactor(uint32_t scale) {
    return kIsInt4<Element> ? Int4Scale(scale) : HighFloat(WideningFactor(__uint_as_float(scale)));
  }

  int row_;
  int distance_;
};

}  // namespace sfi::cuda
