#pragma once

#include <cstdint>

#include "kernels/cuda/decode_page_stream.cuh"

// The running softmax of decode attention: over a warp's pages, then over the warps and blocks that share a segment.
namespace sfi::cuda {

// Weights are 2^(logit - largest).
struct alignas(16) SoftmaxSums {
  float largest = kNoLogit;
  float total = 0;
  float of_candidates = 0;
};
static_assert(sizeof(SoftmaxSums) == kSoftmaxSumFloats * sizeof(float));

// A partial result for one query head: the weighted sum of values, then its SoftmaxSums.
template <int kHeadDim>
inline constexpr int kPartialFloats = kHeadDim + kSoftmaxSumFloats;

// The tokens of the page at `position` that are candidates of the row's selection.
__device__ inline uint32_t CandidatesInPage(const StepRow& row, int32_t position) {
  return position < row.end_candidate ? UINT32_MAX << Min(Max(row.first_candidate - position, 0), kPageTokens) : 0;
}

// Four dimensions of one head, merged from partial results.
struct MergedSlice {
  float4 values{};
  SoftmaxSums sums;

  // `part_sums` is a SoftmaxSums, as one load gives it.
  __device__ void Add(float4 part, float4 part_sums) {
    const float merged = fmaxf(sums.largest, part_sums.x);
    const float own = Exp2(sums.largest - merged);
    const float other = Exp2(part_sums.x - merged);
    values = {values.x * own + part.x * other, values.y * own + part.y * other, values.z * own + part.z * other,
              values.w * own + part.w * other};
    sums = {merged, sums.total * own + part_sums.y * other, sums.of_candidates * own + part_sums.z * other};
  }
  __device__ float4 PackedSums() const { return {sums.largest, sums.total, sums.of_candidates, 0}; }
  // Adds that of the lane whose index differs in `bit`. The whole warp calls it.
  __device__ void AddLane(int bit) {
    const auto theirs = [bit](float4 v) {
      const auto one = [bit](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
      return float4{one(v.x), one(v.y), one(v.z), one(v.w)};
    };
    Add(theirs(values), theirs(PackedSums()));
  }
  // Candidates so far below the largest logit that their weights vanish then count for less than they should.
  __device__ LogNormalisers Normalisers() const {
    return {sums.largest + __log2f(fmaxf(sums.of_candidates, 0x1p-120F)), sums.largest + __log2f(sums.total)};
  }
  __device__ void StoreNormalised(Bf16* target) const {
    const float scale = __frcp_rn(sums.total);
    *reinterpret_cast<uint2*>(target) = {PackBf16(values.x * scale, values.y * scale),
                                         PackBf16(values.z * scale, values.w * scale)};
  }
};

// A page's 16 tokens are the rows of the tensor-core tile and the query heads its 8 columns, which wastes half as much
// as the other way round. So lane (g, t) has logits of tokens g and g + 8, and sums, for heads 2t and 2t + 1.
//
// FP8 is widened to fp16, which the hardware does in one instruction, and the order of a head's dimensions within each
// 16 follows from how the bytes arrive.
template <int kHeadDim, typename Element>
class WarpSoftmax {
 public:
  using Stream = PageStream<kHeadDim, Element>;

  // The tile's columns are `num_columns` vectors, `stride` elements apart.
  __device__ WarpSoftmax(const Bf16* queries, int32_t stride, int32_t num_columns) {
    const auto* pairs = reinterpret_cast<const uint32_t*>(queries + Lane() / 4 * stride);
#pragma unroll
    for (int i = 0; i < kHeadDim / 8; ++i) {
      const int index = kFp8 ? i / 2 * 8 + Lane() % 4 * 2 + i % 2 : i * 4 + Lane() % 4;
      const uint32_t pair = Lane() / 4 < num_columns ? pairs[index] : 0;
      queries_[i] = kFp8 ? PackHalves(LowFloat(pair), HighFloat(pair)) : pair;
    }
  }

  // In base-2 units, as MultiplyAdd lays them out.
  __device__ void Logits(const char* page, float (&logits)[4]) const {
    constexpr float kScale = 1.44269504F * (kHeadDim == 64 ? 0.125F : 0.08838835F);
    float sums[2][4] = {};  // two chains hide the instruction's latency
#pragma unroll
    for (int k = 0; k < Stream::kRowVectors / 2; ++k) {
      const uint4 keys = LoadMatrices(SharedAddress(page) + Stream::Offset(Lane() % 16, 2 * k + Lane() / 16));
      if constexpr (kFp8) {
        MultiplyKeys(sums[0], keys.x, keys.y, 2 * k);
        MultiplyKeys(sums[1], keys.z, keys.w, 2 * k + 1);
      } else {
        MultiplyAdd(sums[k % 2], keys, queries_[2 * k], queries_[2 * k + 1]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      logits[i] = (sums[0][i] + sums[1][i]) * (kScale * PowerOfTwo(ScalesOf(page, i / 2).key_exponent));
    }
  }

  // Raises all heads' logits for one token of the page. `bias` is in natural units.
  __device__ static void AddBias(int32_t token, float bias, float (&logits)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] += Lane() / 4 + i / 2 * 8 == token ? 1.44269504F * bias : 0;
  }

  // Bit i of `mask` and `candidates` is for token i of the page.
  __device__ void Accumulate(const char* page, uint32_t mask, uint32_t candidates, float (&logits)[4]) {
    // A value's scale goes into its weight. The largest such product sets the reference, to keep weights within fp16.
    float weights[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if ((mask >> (Lane() / 4 + i / 2 * 8) & 1U) == 0) logits[i] = -INFINITY;
      weights[i] = kFp8 ? logits[i] + ScalesOf(page, i / 2).value_exponent : logits[i];
    }
    constexpr float kHeadroom = kFp8 ? 14 : 0;
    const float peaks[] = {fmaxf(weights[0], weights[2]) - kHeadroom, fmaxf(weights[1], weights[3]) - kHeadroom};
    if (__any_sync(kAllLanes, peaks[0] > largest_[0] || peaks[1] > largest_[1])) Rescale(peaks);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      weights[i] = Exp2(weights[i] - largest_[i % 2]);
      const float unscaled = kFp8 ? Exp2(logits[i] - largest_[i % 2]) : weights[i];
      total_[i % 2] += unscaled;
      if ((candidates >> (Lane() / 4 + i / 2 * 8) & 1U) != 0) of_candidates_[i % 2] += unscaled;
    }
    const auto pack = [](float low, float high) { return kFp8 ? PackHalves(low, high) : PackBf16(low, high); };
    const uint2 by_head{TransposeMatrix(pack(weights[0], weights[1])), TransposeMatrix(pack(weights[2], weights[3]))};
    const int row = kPageTokens + Lane() % 8 + Lane() / 16 * 8;
#pragma unroll
    for (int k = 0; k < Stream::kRowVectors / 2; ++k) {
      const uint4 values = LoadMatricesTransposed(SharedAddress(page) + Stream::Offset(row, 2 * k + Lane() / 8 % 2));
      if constexpr (kFp8) {
        MultiplyValues(values_[2 * k], values.x, values.z, by_head);
        MultiplyValues(values_[2 * k + 1], values.y, values.w, by_head);
      } else {
        MultiplyAdd(values_[k], values, by_head.x, by_head.y);
      }
    }
  }

  // partials: [num_columns][kPartialFloats]
  __device__ void Store(float* partials, int32_t num_columns) const {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float total = WarpReduce<kWarpSize, 4>(total_[column], Add{});
      const float of_candidates = WarpReduce<kWarpSize, 4>(of_candidates_[column], Add{});
      const int head = Lane() % 4 * 2 + column;
      if (head >= num_columns) continue;
      float* target = partials + head * kPartialFloats<kHeadDim>;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        target[k * 16 + (kFp8 ? Lane() / 4 * 2 : Lane() / 4)] = values_[k][column];
        target[k * 16 + (kFp8 ? Lane() / 4 * 2 + 1 : Lane() / 4 + 8)] = values_[k][2 + column];
      }
      if (Lane() < 4) *reinterpret_cast<SoftmaxSums*>(target + kHeadDim) = {largest_[column], total, of_candidates};
    }
  }

 private:
  static constexpr int kSteps = kHeadDim / 16;
  static constexpr bool kFp8 = kIsFp8<Element>;

  // Of token g + 8 * half.
  __device__ static TokenScales ScalesOf(const char* page, int half) {
    if constexpr (kFp8) return reinterpret_cast<const TokenScales*>(page + Stream::kCellBytes)[Lane() / 4 + 8 * half];
    return {};
  }

  // Each word has dimensions 4t to 4t + 3 of step `k`: `upper` those of token g, and `lower` of g + 8.
  __device__ void MultiplyKeys(float (&sums)[4], uint32_t upper, uint32_t lower, int k) const {
    const uint2 first = Fp8ToHalves(upper);
    const uint2 second = Fp8ToHalves(lower);
    MultiplyAddHalves(sums, {first.x, second.x, first.y, second.y}, queries_[2 * k], queries_[2 * k + 1]);
  }

  // Each word has dimensions 2g and 2g + 1 of two tokens: `earlier` of 2t and 2t + 1, and `later` of those 8 further
  // on.
  __device__ static void MultiplyValues(float (&sums)[4], uint32_t earlier, uint32_t later, uint2 weights) {
    const uint2 first = Fp8ToHalves(__byte_perm(earlier, 0, 0x3120));
    const uint2 second = Fp8ToHalves(__byte_perm(later, 0, 0x3120));
    MultiplyAddHalves(sums, {first.x, first.y, second.x, second.y}, weights.x, weights.y);
  }

  __device__ void Rescale(const float (&peaks)[2]) {
#pragma unroll
    for (int column = 0; column < 2; ++column) {
      const float raised = fmaxf(largest_[column], WarpReduce<kWarpSize, 4>(peaks[column], Larger{}));
      const float factor = Exp2(largest_[column] - raised);
      largest_[column] = raised;
      total_[column] *= factor;
      of_candidates_[column] *= factor;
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
  // Of this lane's tokens only.
  float total_[2] = {};
  float of_candidates_[2] = {};
};

}  // namespace sfi::cuda
