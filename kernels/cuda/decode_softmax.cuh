#pragma once

#include <cstdint>

#include "kernels/cuda/decode_page_stream.cuh"

// The online softmax of decode attention. A warp accumulates it over its pages, and the results are then merged over
// the warps and blocks that share a segment.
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
  // Merges in the slice of the lane whose index differs in `bit`. The whole warp calls it.
  __device__ void AddLane(int bit) {
    const auto theirs = [bit](float4 v) {
      const auto one = [bit](float x) { return __shfl_xor_sync(kAllLanes, x, bit); };
      return float4{one(v.x), one(v.y), one(v.z), one(v.w)};
    };
    Add(theirs(values), theirs(PackedSums()));
  }
  // The candidates' sum is relative to the largest logit of all tokens, so candidates whose weights underflow count for
  // less than they should.
  __device__ LogNormalisers Normalisers() const {
    return {sums.largest + __log2f(fmaxf(sums.of_candidates, 0x1p-120F)), sums.largest + __log2f(sums.total)};
  }
  __device__ void StoreNormalised(Bf16* target, const float* sinks, int32_t head) const {
    const float scale = __frcp_rn(sums.total + (sinks != nullptr ? Exp2(sinks[head] * kLog2E - sums.largest) : 0));
    *reinterpret_cast<uint2*>(target) = {PackBf16(values.x * scale, values.y * scale),
                                         PackBf16(values.z * scale, values.w * scale)};
  }
};

// One warp's attention on tensor cores. A page's 16 tokens are the rows of the MMA tile, and the queries are its 8
// columns, which wastes half as much as the transposed layout. So lane (g, t) holds the logits of tokens g and g + 8,
// and the sums, for columns 2t and 2t + 1 of each of its kTiles tiles. Only the first tile keeps the sums of the
// Selector's candidates.
//
// FP8 is converted to fp16, which takes one instruction. The order of a head's dimensions within each group of 16
// follows from how the bytes arrive.
template <int kHeadDim, typename Element, int kTiles = 1, typename Pages = PageStream<kHeadDim, Element>>
class WarpSoftmax {
 public:
  using Stream = Pages;
  using Logits = float[kTiles][4];  // in base-2 units, as MultiplyAdd lays them out

  // Loads the queries. query_of(column) gives the vector of each of the first `num_columns`.
  template <typename QueryOf>
  __device__ WarpSoftmax(int32_t num_columns, QueryOf query_of) {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int column = tile * kTileHeads + Lane() / 4;
      const auto* pairs = reinterpret_cast<const uint32_t*>(query_of(column));
#pragma unroll
      for (int i = 0; i < kHeadDim / 8; ++i) {
        const int index = kFp8 ? i / 2 * 8 + Lane() % 4 * 2 + i % 2 : i * 4 + Lane() % 4;
        const uint32_t pair = column < num_columns ? pairs[index] : 0;
        queries_[tile][i] = kFp8 ? PackHalves(LowFloat(pair), HighFloat(pair)) : pair;
      }
      largest_[tile][0] = largest_[tile][1] = kNoLogit;
    }
  }

  __device__ void Multiply(const char* page, Logits& logits) const {
    constexpr float kScale = kLog2E * kSoftmaxScale<kHeadDim>;
    constexpr int kChains = kTiles > 2 ? 1 : 2;  // they hide the instruction's latency, as further tiles do
    float sums[kChains][kTiles][4] = {};
    const auto add = [&](int step, uint4 keys) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        MultiplyAddAs(sums[step % kChains][tile], keys, {queries_[tile][2 * step], queries_[tile][2 * step + 1]});
      }
    };
#pragma unroll
    for (int k = 0; k < Stream::kRowVectors / 2; ++k) {
      const uint4 keys = LoadMatrices(SharedAddress(page) + LaneOffset(Lane() % 16, Lane() / 16, k));
      if constexpr (kFp8) {
        add(2 * k, WidenKeys(keys.x, keys.y));
        add(2 * k + 1, WidenKeys(keys.z, keys.w));
      } else {
        add(k, keys);
      }
    }
    ForEachLogit([&](int tile, int i) {
      const float sum = kChains == 1 ? sums[0][tile][i] : sums[0][tile][i] + sums[kChains - 1][tile][i];
      logits[tile][i] = sum * (kScale * PowerOfTwo(ScalesOf(page, i / 2).key_exponent));
    });
  }

  // Calls use(tile, i) for each of a lane's Logits, which is that of TokenOf(i) and ColumnOf(tile, i).
  template <typename Use>
  __device__ static void ForEachLogit(Use use) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) use(i / 4, i % 4);
  }
  __device__ static int TokenOf(int i) { return Lane() / 4 + i / 2 * 8; }
  __device__ static int ColumnOf(int tile, int i) { return tile * kTileHeads + Lane() % 4 * 2 + i % 2; }

  // Raises all columns' logits for one token of the page. `bias` is in natural units.
  __device__ static void AddBias(int32_t token, float bias, Logits& logits) {
    ForEachLogit([&](int tile, int i) { logits[tile][i] += TokenOf(i) == token ? 1.44269504F * bias : 0; });
  }

  // Bit i of `mask` and `candidates` is for token i of the page.
  __device__ void Accumulate(const char* page, uint32_t mask, uint32_t candidates, Logits& logits) {
    // A value's scale goes into its weight. The largest such product sets the reference, to keep weights within fp16.
    constexpr float kHeadroom = kFp8 ? 14 : 0;
    const auto scaled = [&](int tile, int i) {
      return kFp8 ? logits[tile][i] + ScalesOf(page, i / 2).value_exponent : logits[tile][i];
    };
    ForEachLogit([&](int tile, int i) {
      if ((mask >> TokenOf(i) & 1U) == 0) logits[tile][i] = -INFINITY;
    });
    const auto peak = [&](int tile, int column) {
      return fmaxf(scaled(tile, column), scaled(tile, 2 + column)) - kHeadroom;
    };
    bool rises = false;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) rises |= peak(i / 2, i % 2) > largest_[i / 2][i % 2];
    if (__any_sync(kAllLanes, rises)) {
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) Rescale(i / 2, i % 2, peak(i / 2, i % 2));
    }

    uint2 by_column[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      float weights[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        weights[i] = Exp2(scaled(tile, i) - largest_[tile][i % 2]);
        const float unscaled = kFp8 ? Exp2(logits[tile][i] - largest_[tile][i % 2]) : weights[i];
        total_[tile][i % 2] += unscaled;
        if (tile == 0 && (candidates >> TokenOf(i) & 1U) != 0) of_candidates_[i % 2] += unscaled;
      }
      const auto pack = [](float low, float high) { return kFp8 ? PackHalves(low, high) : PackBf16(low, high); };
      by_column[tile] = {TransposeMatrix(pack(weights[0], weights[1])), TransposeMatrix(pack(weights[2], weights[3]))};
    }
    const auto add = [&](int step, uint4 values) {
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) MultiplyAddAs(values_[tile][step], values, by_column[tile]);
    };
    const int row = kPageTokens + Lane() % 8 + Lane() / 16 * 8;
#pragma unroll
    for (int k = 0; k < Stream::kRowVectors / 2; ++k) {
      const uint4 values = LoadMatricesTransposed(SharedAddress(page) + LaneOffset(row, Lane() / 8 % 2, k));
      if constexpr (kFp8) {
        add(2 * k, WidenValues(values.x, values.z));
        add(2 * k + 1, WidenValues(values.y, values.w));
      } else {
        add(k, values);
      }
    }
  }

  // partials: [num_columns][kPartialFloats]
  __device__ void Store(float* partials, int32_t num_columns) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const int tile = i / 2;
      const int own = i % 2;
      const float total = WarpReduce<kWarpSize, 4>(total_[tile][own], Add{});
      const float of_candidates = tile == 0 ? WarpReduce<kWarpSize, 4>(of_candidates_[own], Add{}) : 0;
      if (ColumnOf(tile, own) >= num_columns) continue;
      float* target = partials + ColumnOf(tile, own) * kPartialFloats<kHeadDim>;
#pragma unroll
      for (int k = 0; k < kSteps; ++k) {
        target[k * 16 + (kFp8 ? Lane() / 4 * 2 : Lane() / 4)] = values_[tile][k][own];
        target[k * 16 + (kFp8 ? Lane() / 4 * 2 + 1 : Lane() / 4 + 8)] = values_[tile][k][2 + own];
      }
      if (Lane() < 4) *reinterpret_cast<SoftmaxSums*>(target + kHeadDim) = {largest_[tile][own], total, of_candidates};
    }
  }

 private:
  static constexpr int kSteps = kHeadDim / 16;
  static constexpr bool kFp8 = kIsFp8<Element>;

  // Stream::Offset(row, 2 * k + odd), in a form that leaves four values for the lane to keep, and constants.
  __device__ static uint32_t LaneOffset(int row, int odd, int k) {
    return (Stream::Offset(row, odd) ^ k % 4 * 32) + Stream::Offset(0, k / 4 * 8);
  }

  // Of token g + 8 * half.
  __device__ static TokenScales ScalesOf(const char* page, int half) {
    if constexpr (kFp8) return reinterpret_cast<const TokenScales*>(page + Stream::kCellBytes)[Lane() / 4 + 8 * half];
    return {};
  }

  __device__ static void MultiplyAddAs(float (&sums)[4], uint4 a, uint2 b) {
    kFp8 ? MultiplyAddHalves(sums, a, b.x, b.y) : MultiplyAdd(sums, a, b.x, b.y);
  }

  // Each word has dimensions 4t to 4t + 3 of a step: `upper` those of token g, and `lower` of g + 8.
  __device__ static uint4 WidenKeys(uint32_t upper, uint32_t lower) {
    const uint2 first = Fp8ToHalves(upper);
    const uint2 second = Fp8ToHalves(lower);
    return {first.x, second.x, first.y, second.y};
  }

  // Each word has dimensions 2g and 2g + 1 of two tokens: `earlier` of 2t and 2t + 1, and `later` of those 8 further
  // on.
  __device__ static uint4 WidenValues(uint32_t earlier, uint32_t later) {
    const uint2 first = Fp8ToHalves(__byte_perm(earlier, 0, 0x3120));
    const uint2 second = Fp8ToHalves(__byte_perm(later, 0, 0x3120));
    return {first.x, first.y, second.x, second.y};
  }

  __device__ void Rescale(int tile, int own, float peak) {
    const float raised = fmaxf(largest_[tile][own], WarpReduce<kWarpSize, 4>(peak, Larger{}));
    const float factor = Exp2(largest_[tile][own] - raised);
    largest_[tile][own] = raised;
    total_[tile][own] *= factor;
    if (tile == 0) of_candidates_[own] *= factor;
#pragma unroll
    for (auto& sums : values_[tile]) {
      sums[own] *= factor;
      sums[2 + own] *= factor;
    }
  }

  uint32_t queries_[kTiles][kHeadDim / 8];
  float values_[kTiles][kSteps][4] = {};
  float largest_[kTiles][2];
  // Of this lane's tokens only.
  float total_[kTiles][2] = {};
  float of_candidates_[2] = {};
};

// Writes one lane's logits of a row's first token to global memory, for the Selector.
class LogitRecorder {
 public:
  // The first tile's first columns are the segment's heads at that token, if the warp `has_first_token`.
  __device__ LogitRecorder(const DecodeLayer& layer, const StepRow& row, const Segment& segment, bool has_first_token)
      : num_heads_(has_first_token && IsRefresh(row.kind) ? segment.num_heads - Lane() % 4 * 2 : 0),
        head_stride_(RoundUp(row.length, kPageTokens)) {
    if (num_heads_ <= 0) return;
    target_ = layer.OwnRecord().logits + RecordedPlace(Lane() / 4) +
              LogitOffset(row.scratch_token, row.length, layer.num_heads, segment.first_head + Lane() % 4 * 2);
  }

  // For the page at `position`.
  __device__ void Record(int32_t position, const float (&logits)[4]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (i < num_heads_ && position < head_stride_)
        *reinterpret_cast<uint32_t*>(target_ + i * head_stride_ + position) = PackHalves(logits[i], logits[2 + i]);
    }
  }

 private:
  int32_t num_heads_;
  int32_t head_stride_;
  RecordedLogit* target_ = nullptr;
};

}  // namespace sfi::cuda
