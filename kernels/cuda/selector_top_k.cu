#include "kernels/common/selector_math.h"
#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/selector_stages.cuh"

namespace sfi::cuda {
namespace {

// One job's and head's search for its K-th score. Every pass leaves the histogram and the counter at zero.
struct TopKState {
  int32_t histogram[kRadixBins];
  RadixState threshold;
  int32_t arrivals;
  int32_t padding;
};
static_assert(sizeof(TopKState) == kTopKStateWords * sizeof(int32_t));

__device__ TopKState& StateOf(const SelectorLayer& layer, const Chunk& chunk) {
  return reinterpret_cast<TopKState*>(layer.scratch.top_k_state)[chunk.job_index * chunk.num_kv_heads + chunk.head];
}

__device__ float* FinalScores(const SelectorLayer& layer, const Chunk& chunk) {
  return layer.scratch.evidence + chunk.Candidates() + chunk.first;
}

__device__ float WithExclusivity(const SelectorLayer& layer, const Chunk& chunk, int32_t candidate, float score) {
  float largest = score;
  float total = 0;
  for (int32_t head = 0; head < chunk.num_kv_heads; ++head) {
    const float other = layer.scratch.scores[CandidateOffset(chunk.job, chunk.num_kv_heads, head) + candidate];
    const float merged = fmaxf(largest, other);
    total = total * expf(0.5F * (largest - merged)) + expf(0.5F * (other - merged));
    largest = merged;
  }
  const float share = expf(0.5F * (score - largest)) / total;
  return score + chunk.job.policy.exclusivity * logf(fmaxf(share, kSelectorEpsilon));
}

// The last block to add its chunk to a head's histogram fixes the next digit. Pass 0 also makes the final scores.
__global__ void __launch_bounds__(kSelectorThreads)
    HistogramKernel(const __grid_constant__ SelectorLayer layer, int pass) {
  __shared__ int32_t histogram[kRadixBins];
  ForEachChunk(layer, [&](const Chunk& chunk) {
    TopKState& state = StateOf(layer, chunk);
    // A policy that selects nothing still gets a threshold, and EmitKernel drops what passes it.
    const RadixState before =
        pass == 0 ? RadixState{0, Max(Min(chunk.job.policy.selected, chunk.num_candidates), 1)} : state.threshold;
    float* final_scores = FinalScores(layer, chunk);
    const float* source = pass == 0 ? layer.scratch.scores + chunk.Candidates() + chunk.first : final_scores;
    float scores[kCandidatesPerThread];
#pragma unroll
    for (int i = 0; i < kCandidatesPerThread; ++i) scores[i] = source[Min(Strided(i), chunk.size - 1)];
    for (int bin = threadIdx.x; bin < kRadixBins; bin += kSelectorThreads) histogram[bin] = 0;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kCandidatesPerThread; ++i) {
      if (Strided(i) >= chunk.size) break;
      if (pass == 0) {
        if (chunk.job.policy.exclusivity != 0)
          scores[i] = WithExclusivity(layer, chunk, chunk.first + Strided(i), scores[i]);
        final_scores[Strided(i)] = scores[i];
      }
      CountKey(histogram, OrderedKey(scores[i]), before.key, pass);
    }
    __syncthreads();
    for (int bin = threadIdx.x; bin < kRadixBins; bin += kSelectorThreads) {
      if (histogram[bin] != 0) atomicAdd(&state.histogram[bin], histogram[bin]);
    }
    if (!IsLastBlockToArrive(&state.arrivals, chunk.num_chunks)) return;
    const RadixState after =
        NarrowRadix<kSelectorThreads>(before, pass, [&](int bin) { return atomicExch(&state.histogram[bin], 0); });
    if (threadIdx.x == 0) state.threshold = after;
  });
}

// Bit i is set if candidate 8 * thread + i of the chunk scores above the threshold (x) or equals it (y).
__device__ uint2 CompareRun(const SelectorLayer& layer, const Chunk& chunk, uint32_t threshold) {
  static_assert(kCandidatesPerThread == 8);
  const int32_t first = threadIdx.x * 8;
  uint2 bits{};
  if (first >= chunk.size) return bits;
  const auto* source = reinterpret_cast<const float4*>(FinalScores(layer, chunk) + first);
  const float4 low = source[0];
  const float4 high = source[1];
  const float scores[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    if (first + i >= chunk.size) break;
    if (OrderedKey(scores[i]) > threshold) bits.x |= 1U << i;
    if (OrderedKey(scores[i]) == threshold) bits.y |= 1U << i;
  }
  return bits;
}

// Both counts of a chunk fit one word, so one scan serves.
__device__ PrefixSum CountBoth(uint2 bits) {
  return BlockPrefixSum<kSelectorThreads>(__popc(bits.x) << 16 | __popc(bits.y));
}

__global__ void __launch_bounds__(kSelectorThreads) CountKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    const int32_t total = CountBoth(CompareRun(layer, chunk, StateOf(layer, chunk).threshold.key)).total;
    if (threadIdx.x == 0) layer.scratch.chunk_counts[chunk.Entry(chunk.index)] = {total >> 16, total & 0xFFFF};
  });
}

// A chosen candidate's place is the number chosen before it. Of the ties, the earliest are chosen.
__global__ void __launch_bounds__(kSelectorThreads) EmitKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    const Policy& policy = chunk.job.policy;
    if (policy.selected == 0) return;
    const RadixState threshold = StateOf(layer, chunk).threshold;
    int32_t above = 0;
    int32_t ties = 0;
    for (int32_t index = Lane(); index < chunk.index; index += kWarpSize) {
      const int2 counts = layer.scratch.chunk_counts[chunk.Entry(index)];
      above += counts.x;
      ties += counts.y;
    }
    const uint2 bits = CompareRun(layer, chunk, threshold.key);
    const int32_t before = CountBoth(bits).before;
    above = __reduce_add_sync(kAllLanes, above) + (before >> 16);
    ties = __reduce_add_sync(kAllLanes, ties) + (before & 0xFFFF);

    for (uint32_t rest = bits.x | bits.y; rest != 0; rest &= rest - 1) {
      const int i = __ffs(rest) - 1;
      const bool is_tie = (bits.y >> i & 1U) != 0;
      const int32_t place = policy.sink + above + Min(ties, threshold.wanted);
      if (is_tie && ties++ >= threshold.wanted) continue;
      if (!is_tie) ++above;
      const int32_t page = layer.slots.PackedPages(chunk.job.slot)[place / kPageTokens];
      const int64_t cell = layer.pool.layout.Cell(layer.layer, page, chunk.head);
      layer.pool.tags[KvLayout::TagOffset(cell, place % kPageTokens)].position =
          policy.sink + chunk.first + threadIdx.x * 8 + i;
    }
  });
}

}  // namespace

void ChoosePositions(const SelectorLayer& layer, cudaStream_t stream) {
  for (int pass = 0; pass < kRadixPasses; ++pass) Launch(HistogramKernel, SelectorShape(), stream, layer, pass);
  Launch(CountKernel, SelectorShape(), stream, layer);
  Launch(EmitKernel, SelectorShape(), stream, layer);
}

}  // namespace sfi::cuda
