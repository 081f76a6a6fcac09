#include "kernels/common/summary.h"
#include "kernels/cuda/head_vector.cuh"
#include "kernels/cuda/selector_stages.cuh"

// One block makes the summary for one KV head of one job. A thread weighs one sample, and a warp adds up its own.
// Beside attention each dependent load takes microseconds, so loads go in batches.
namespace sfi::cuda {
namespace {

static_assert(kSummarySamples <= kSelectorThreads);

struct Sample {
  int64_t cell;
  int32_t token;
  float evidence;  // zero if it was chosen, or if this thread has none and repeats the last
};

// The whole block calls it.
__device__ Sample OwnSample(const SelectorLayer& layer, const LayerJob& job, int32_t head) {
  __shared__ int32_t sampled[kSelectorThreads];
  __shared__ bool left_out[kSelectorThreads];
  const Policy& policy = job.policy;
  const int32_t candidates = policy.NumCandidates(job.length);
  const int32_t samples = NumSummarySamples(candidates);
  const auto own = static_cast<int32_t>(threadIdx.x);
  const int32_t position = policy.sink + SampledCandidate(Min(own, samples - 1), candidates);
  const int64_t offset = PositionOffset(job, layer.pool.layout.num_kv_heads, head);
  const float root = layer.scratch.roots[offset + position];
  const int64_t cell = ContextCell(layer, job, position, head);
  sampled[own] = position;
  left_out[own] = own < samples;
  __syncthreads();

  constexpr int kBatch = 6;  // loads in flight
  const int32_t* chosen = layer.scratch.ChosenPositions(policy) + offset;
  for (int32_t first = own; first < policy.selected; first += kBatch * kSelectorThreads) {
    int32_t positions[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) positions[i] = chosen[Min(first + i * kSelectorThreads, policy.selected - 1)];
#pragma unroll
    for (const int32_t taken : positions) {
      const int32_t sample = SampleAround(taken - policy.sink, candidates);
      if (sampled[sample] == taken) left_out[sample] = false;
    }
  }
  __syncthreads();
  return {cell, position % kPageTokens, left_out[own] ? root * root : 0};
}

// A lane's share of a token. The first half of a warp has the key, and the second the value.
template <int kHeadDim, typename Number>
struct alignas(Min<size_t>(2 * kHeadDim / kWarpSize * sizeof(Number), 16)) LaneShare {
  static constexpr int kSize = 2 * kHeadDim / kWarpSize;
  Number at[kSize];
};

template <int kHeadDim, typename Element>
__device__ LaneShare<kHeadDim, float> SumOverWarp(const KvPool& pool, const Sample& own, float weight) {
  using Share = LaneShare<kHeadDim, Element>;
  constexpr int kBatch = kHeadDim > 256 ? 2 : 8;  // loads in flight
  const bool of_values = Lane() >= kWarpSize / 2;
  TokenScales scales{};
  if constexpr (kIsFp8<Element>) scales = pool.scales[KvLayout::TagOffset(own.cell, own.token)];
  const float key_weight = weight * PowerOfTwo(scales.key_exponent);
  const float value_weight = weight * PowerOfTwo(scales.value_exponent);
  const int64_t offset = pool.layout.KeyOffset(own.cell, own.token);
  const Element* source = pool.Key<Element>(0, of_values ? kPageTokens : 0) + Lane() % (kWarpSize / 2) * Share::kSize;

  LaneShare<kHeadDim, float> sum{};
#pragma unroll 1
  for (int first = 0; first < kWarpSize; first += kBatch) {
    Share shares[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      shares[i] = *reinterpret_cast<const Share*>(source + __shfl_sync(kAllLanes, offset, first + i));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float for_key = __shfl_sync(kAllLanes, key_weight, first + i);
      const float for_value = __shfl_sync(kAllLanes, value_weight, first + i);
#pragma unroll
      for (int j = 0; j < Share::kSize; ++j) {
        if constexpr (kIsFp8<Element>) {
          sum.at[j] += (of_values ? for_value : for_key) * DecodeFp8(shares[i].at[j]);
        } else {
          sum.at[j] += for_key * ToFloat(shares[i].at[j]);
        }
      }
    }
  }
  return sum;
}

// The whole block calls it. Even warps get the key, and odd ones the value.
template <int kHeadDim>
__device__ HeadVector<kHeadDim> SumOverBlock(const LaneShare<kHeadDim, float>& own) {
  using Vector = HeadVector<kHeadDim>;
  constexpr int kRows = kSelectorWarps / 2;  // to save shared memory
  __shared__ float sums[kRows][2 * kHeadDim];
  float* target = sums[Warp() % kRows] + Lane() * own.kSize;
  for (int turn = 0; turn < 2; ++turn) {
#pragma unroll
    for (int i = 0; i < own.kSize; ++i) {
      if (Warp() / kRows == turn) target[i] = (turn == 0 ? 0 : target[i]) + own.at[i];
    }
    __syncthreads();
  }
  Vector total{};
  for (const auto& row : sums) {
    const float* low = row + Warp() % 2 * kHeadDim + Lane() * Vector::kPairs;
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i) {
      total.low[i] += low[i];
      total.high[i] += low[kHeadDim / 2 + i];
    }
  }
  return total;
}

template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads, 3) SummaryKernel(const __grid_constant__ SelectorLayer layer) {
  const KvPool& pool = layer.pool;
  const int32_t kv_heads = pool.layout.num_kv_heads;
  const JobList jobs(layer);
  for (int32_t item = blockIdx.x; item < jobs.NumJobs() * kv_heads; item += gridDim.x) {
    const LayerJob job = jobs[item / kv_heads];
    if (job.policy.NumSummaries(job.length) == 0) continue;
    const int32_t head = item % kv_heads;
    const int32_t place = job.policy.NumPacked(job.length);
    const int32_t page = layer.slots.PackedPages(job.slot)[place / kPageTokens];
    const Sample own = OwnSample(layer, job, head);
    const float total = BlockReduce<kSelectorThreads>(own.evidence, Add{});
    const bool has_weight = total > kLeastSummaryEvidence;
    const float weight = has_weight ? own.evidence / total : 0;
    const float entropy = BlockReduce<kSelectorThreads>(EntropyTerm(weight), Add{});
    const HeadVector<kHeadDim> mean = SumOverBlock(SumOverWarp<kHeadDim, Element>(pool, own, weight));
    if (Warp() > 1) continue;

    const int64_t cell = pool.layout.Cell(job.layer, page, head);
    if (Warp() == 1) {
      CacheValue<Element>(mean, pool, cell, place % kPageTokens);
      continue;
    }
    CacheKey<Element>(mean, pool, cell, place % kPageTokens);
    if (Lane() == 0) {
      pool.tags[KvLayout::TagOffset(cell, place % kPageTokens)].logit_bias =
          has_weight ? SummaryBias(entropy, job.policy.NumCandidates(job.length)) : -INFINITY;
    }
  }
}

}  // namespace

void Summarise(const SelectorLayer& layer, cudaStream_t stream) {
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    Launch(SummaryKernel<kHeadDim, Element>, HeadwiseShape(kSelectorThreads), stream, layer);
  });
}

}  // namespace sfi::cuda
