#include "kernels/common/summary.h"
#include "kernels/cuda/head_vector.cuh"
#include "kernels/cuda/selector_stages.cuh"

// One block makes the summary for one KV head of one job. A thread weighs one sample, and a warp adds up its own.
namespace sfi::cuda {
namespace {

static_assert(kSummarySamples <= kSelectorThreads);

struct Sample {
  int64_t cell = 0;
  int32_t token = 0;
  float evidence = 0;  // zero if it was chosen, or if this thread has none
};

__device__ Sample OwnSample(const SelectorLayer& layer, const SelectorJob& job, int32_t head) {
  const int32_t candidates = job.policy.NumCandidates(job.length);
  if (threadIdx.x >= NumSummarySamples(candidates)) return {};
  const int32_t position = job.policy.sink + SampledCandidate(threadIdx.x, candidates);
  const int64_t offset = PositionOffset(job, layer.pool.layout.num_kv_heads, head);
  const int32_t* chosen = layer.scratch.ChosenPositions(job.policy) + offset;
  const auto chosen_at = [&](int32_t index) { return chosen[index]; };
  const bool is_chosen =
      job.policy.selected > 0 && chosen[LastAtMost(job.policy.selected, position, chosen_at)] == position;
  return {ContextCell(layer, job.slot, position, head), position % kPageTokens,
          is_chosen ? 0 : layer.scratch.evidence[offset + position]};
}

template <int kHeadDim, typename Element>
__device__ void AddWeighted(const Element* source, float weight, HeadVector<kHeadDim>& sum) {
  constexpr int kPairs = HeadVector<kHeadDim>::kPairs;
  const auto widen = [](Element element) {
    if constexpr (kIsFp8<Element>) {
      return DecodeFp8(element);
    } else {
      return ToFloat(element);
    }
  };
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    sum.low[i] += weight * widen(source[Lane() * kPairs + i]);
    sum.high[i] += weight * widen(source[kHeadDim / 2 + Lane() * kPairs + i]);
  }
}

// The whole block calls it, and its first warp gets the weighted sum of the samples' keys, or of their values.
template <int kHeadDim, typename Element>
__device__ HeadVector<kHeadDim> WeightedSum(const KvPool& pool, const Sample& own, float weight, bool of_values) {
  using Vector = HeadVector<kHeadDim>;
  if constexpr (kIsFp8<Element>) {
    const TokenScales scales = pool.scales[KvLayout::TagOffset(own.cell, own.token)];
    if (weight > 0) weight *= PowerOfTwo(of_values ? scales.value_exponent : scales.key_exponent);
  }
  const int64_t offset = pool.layout.KeyOffset(own.cell, own.token + (of_values ? kPageTokens : 0));
  Vector sum{};
#pragma unroll 8
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const float factor = __shfl_sync(kAllLanes, weight, lane);
    const Element* source = pool.Key<Element>(0, 0) + __shfl_sync(kAllLanes, offset, lane);
    if (factor > 0) AddWeighted(source, factor, sum);  // without a sample, `source` may hold anything
  }

  __shared__ Vector of_thread[kSelectorThreads];
  __syncthreads();
  of_thread[threadIdx.x] = sum;
  __syncthreads();
  for (int warp = 1; Warp() == 0 && warp < kSelectorWarps; ++warp) {
#pragma unroll
    for (int i = 0; i < Vector::kPairs; ++i) {
      sum.low[i] += of_thread[warp * kWarpSize + Lane()].low[i];
      sum.high[i] += of_thread[warp * kWarpSize + Lane()].high[i];
    }
  }
  return sum;
}

template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads) SummaryKernel(const __grid_constant__ SelectorLayer layer) {
  const KvPool& pool = layer.pool;
  const int32_t kv_heads = pool.layout.num_kv_heads;
  for (int32_t item = blockIdx.x; item < layer.step.header->num_jobs * kv_heads; item += gridDim.x) {
    const SelectorJob& job = layer.step.jobs[item / kv_heads];
    if (job.policy.NumSummaries(job.length) == 0) continue;
    const int32_t head = item % kv_heads;
    const Sample own = OwnSample(layer, job, head);
    const float total = BlockReduce<kSelectorThreads>(own.evidence, Add{});
    const bool has_weight = total > kLeastSummaryEvidence;
    const float weight = has_weight ? own.evidence / total : 0;
    const float entropy = BlockReduce<kSelectorThreads>(EntropyTerm(weight), Add{});
    const auto key = WeightedSum<kHeadDim, Element>(pool, own, weight, /*of_values=*/false);
    const auto value = WeightedSum<kHeadDim, Element>(pool, own, weight, /*of_values=*/true);
    if (Warp() != 0) continue;

    const int32_t place = job.policy.NumPacked(job.length);
    const int64_t cell = pool.layout.Cell(layer.layer, layer.slots.PackedPages(job.slot)[place / kPageTokens], head);
    CacheKey<Element>(key, pool, cell, place % kPageTokens);
    CacheValue<Element>(value, pool, cell, place % kPageTokens);
    if (Lane() == 0) {
      pool.tags[KvLayout::TagOffset(cell, place % kPageTokens)].logit_bias =
          has_weight ? SummaryBias(entropy, job.policy.NumCandidates(job.length)) : -INFINITY;
    }
  }
}

}  // namespace

void Summarise(const SelectorLayer& layer, cudaStream_t stream) {
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    Launch(SummaryKernel<kHeadDim, Element>, {dim3(Gpu().multiprocessors), kSelectorThreads}, stream, layer);
  });
}

}  // namespace sfi::cuda
