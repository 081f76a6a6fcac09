#pragma once

#include <cstdint>

#include "kernels/cuda/decode_page_stream.cuh"

// The running softmax of decode attention: over a warp's pages, then over the warps and blocks that share a segment.
namespace sfi::cuda {

inline constexpr float kNoLogit = -1e30F;  // finite, so that an empty part merges without NaN

// A partial result for one query head: the weighted sum of values, then the largest logit and the sum of weights.
template <int kHeadDim>
inline constexpr int kPartialFloats = kHeadDim + AttentionScratch::kFloatsAfterHead;

// Four dimensions of one head, merged from partial results.
struct MergedSlice {
  float4 values{};
  float largest = kNoLogit;
  float total = 0;

  __device__ void Add(float4 part, float2 part_stats) {
    const float merged = fmaxf(largest, part_stats.x);
    const float own = Exp2(largest - merged);
    const float other = Exp2(part_stats.x - merged);
    values = {values.x * own + part.x * other, values.y * own + part.y * other, values.z * own + part.z * other,
              values.w * own + part.w * other};
    total = total * own + part_stats.y * other;
    largest = merged;
  }
  __device__ void StoreNormalised(Bf16* target) const {
    const float scale = __frcp_rn(total);
    *reinterpret_cast<uint2*>(target) = {PackBf16(values.x * scale, values.y * scale),
                                         PackBf16(values.z * scale, values.w * scale)};
  }
};

// A page's 16 tokens are the rows of the tensor-core tile and the query heads its 8 columns, which wastes half as much
// as the other way round. So lane (g, t) has logits of tokens g and g + 8, and sums, for heads 2t and 2t + 1.
template <int kHeadDim>
class WarpSoftmax {
 public:
  using Stream = PageStream<kHeadDim>;
  static constexpr int kQueryStride = kHeadDim + 8;  // padded against bank conflicts

  __device__ WarpSoftmax(const Bf16* queries, int32_t num_heads) {
    const auto* own = reinterpret_cast<const uint32_t*>(queries + Lane() / 4 * kQueryStride) + Lane() % 4;
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) queries_[i] = Lane() / 4 < num_heads ? own[i * 4] : 0;
  }

  // In base-2 units, as MultiplyAdd lays them out.
  __device__ void Logits(uint32_t page, float (&logits)[4]) const {
    constexpr float kScale = 1.44269504F * (kHeadDim == 64 ? 0.125F : 0.08838835F);
    float sums[2][4] = {};  // two chains hide the instruction's latency
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      MultiplyAdd(sums[k % 2], LoadMatrices(page + Stream::Offset(Lane() % 16, 2 * k + Lane() / 16)), queries_[2 * k],
                  queries_[2 * k + 1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = (sums[0][i] + sums[1][i]) * kScale;
  }

  __device__ void Accumulate(uint32_t page, uint32_t mask, float (&logits)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((mask >> (Lane() / 4 + i / 2 * 8) & 1U) == 0) logits[i] = -INFINITY;
    }
    const float peaks[] = {fmaxf(logits[0], logits[2]), fmaxf(logits[1], logits[3])};
    if (__any_sync(kAllLanes, peaks[0] > largest_[0] || peaks[1] > largest_[1])) Rescale(peaks);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      logits[i] = Exp2(logits[i] - largest_[i % 2]);
      total_[i % 2] += logits[i];
    }
    const uint32_t first = TransposeMatrix(PackBf16(logits[0], logits[1]));
    const uint32_t second = TransposeMatrix(PackBf16(logits[2], logits[3]));
    const int row = kPageTokens + Lane() % 8 + Lane() / 16 * 8;
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      MultiplyAdd(values_[k], LoadMatricesTransposed(page + Stream::Offset(row, 2 * k + Lane() / 8 % 2)), first,
                  second);
    }
  }

  // partials: [num_heads][kPartialFloats]
  __device__ void Store(float* partials, int32_t num_heads) const {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float total = WarpReduce<kWarpSize, 4>(total_[column], Add{});
      const int head = Lane() % 4 * 2 + column;
      if (head >= num_heads) continue;
      float* target = partials + head * kPartialFloats<kHeadDim>;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        target[k * 16 + Lane() / 4] = values_[k][column];
        target[k * 16 + 8 + Lane() / 4] = values_[k][2 + column];
      }
      if (Lane() < 4) *reinterpret_cast<float2*>(target + kHeadDim) = {largest_[column], total};
    }
  }

 private:
  static constexpr int kSteps = kHeadDim / 16;

  __device__ void Rescale(const float (&peaks)[2]) {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float raised = fmaxf(largest_[column], WarpReduce<kWarpSize, 4>(peaks[column], Larger{}));
      const float factor = Exp2(largest_[column] - raised);
      largest_[column] = raised;
      total_[column] *= factor;
#pragma unroll
      for (auto& sums : values_) {
        sums[column] *= factor;
        sums[2 + column] *= factor;
      }
    }
  }

  uint32_t queries_[kHeadDim / 8];
  float values_[kSteps][4] = {};
  float largest_[2] = {kNoLogit, kNoLogit};
  float total_[2] = {};  // this lane's tokens only
};

}  // namespace sfi::cuda
