#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/common/selector_math.h"
#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/selector.h"

// What the Selector's stages share. They run beside the next layers' kernels, which leave a multiprocessor 10 KB of
// shared memory and 20K registers, so a block keeps to that.
namespace sfi::cuda {

inline constexpr int kSelectorThreads = 256;
inline constexpr int kSelectorBlocks = 4;  // for each multiprocessor
inline constexpr int kSelectorWarps = kSelectorThreads / kWarpSize;
static_assert(kSelectorChunk <= kRun * kSelectorThreads && kSelectorChunk % kPageTokens == 0);

// One KV head's chunk of one job's positions.
struct Chunk {
  SelectorJob job;
  int32_t head;
  int32_t index;  // within the job
  int32_t first;  // its positions, of which those below the policy's sink are no candidates
  int32_t end;
  int32_t num_kv_heads;

  // Into the arrays by chunk.
  __device__ int64_t Entry(int32_t chunk) const { return int64_t{job.first_chunk + chunk} * num_kv_heads + head; }
  // Into the arrays by position.
  __device__ int64_t Offset(int32_t position) const { return PositionOffset(job, num_kv_heads, head) + position; }
  __device__ bool IsFromPrompt() const { return job.first_query >= 0; }
  // Where this thread's run begins. It has none if that is not below `end`.
  __device__ int32_t OwnRun() const { return first + static_cast<int32_t>(threadIdx.x) * kRun; }
};

template <typename Work>
__device__ void ForEachChunk(const SelectorLayer& layer, Work work) {
  const StepHeader header = *layer.step.header;
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  for (int32_t item = blockIdx.x; item < header.num_chunks * kv_heads; item += gridDim.x) {
    Chunk chunk;
    chunk.num_kv_heads = kv_heads;
    chunk.head = item % kv_heads;
    const int32_t job =
        LastAtMost(header.num_jobs, item / kv_heads, [&](int32_t index) { return layer.step.jobs[index].first_chunk; });
    chunk.job = layer.step.jobs[job];
    chunk.index = item / kv_heads - chunk.job.first_chunk;
    chunk.first = chunk.index * kSelectorChunk;
    chunk.end = Min(chunk.first + kSelectorChunk, chunk.job.EndCandidate());
    work(chunk);
  }
}

struct alignas(16) Run {
  float values[kRun];

  __device__ static Run Load(const float* source) { return *reinterpret_cast<const Run*>(source); }
  __device__ void Store(float* target) const { *reinterpret_cast<Run*>(target) = *this; }
  __device__ float& operator[](int index) { return values[index]; }
  __device__ float operator[](int index) const { return values[index]; }
};

// Orders candidates by their scores, with NaN as the worst, and puts them all above the sink.
__device__ __forceinline__ uint32_t ScoreKey(int32_t sink, int32_t position, float score) {
  return position < sink ? 0 : OrderedKey(fmaxf(score, -INFINITY));
}

// A coarser order, in steps of 1/64 over the scores that occur. Only the sink has bin 0.
__device__ __forceinline__ int32_t ScoreBin(uint32_t key) {
  return key == 0 ? 0 : static_cast<int32_t>(fmaxf(fminf(FromOrderedKey(key) * 64 + kRadixBins, kRadixBins - 1), 1));
}

__device__ inline uint16_t RunBin(int32_t sink, int32_t position, const Run& run) {
  uint32_t best = 0;
#pragma unroll
  for (int i = 0; i < kRun; ++i) best = Max(best, ScoreKey(sink, position + i, run[i]));
  return ScoreBin(best);
}

__device__ inline void StoreScores(const SelectorLayer& layer, const Chunk& chunk, int32_t position, const Run& run,
                                   float* scores) {
  run.Store(scores + chunk.Offset(position));
  layer.scratch.run_bins[chunk.Offset(position) / kRun] = RunBin(chunk.job.policy.sink, position, run);
}

__device__ inline int32_t GroupSize(const SelectorLayer& layer) {
  return layer.num_heads / layer.pool.layout.num_kv_heads;
}

__device__ inline int64_t ContextCell(const SelectorLayer& layer, int32_t slot, int32_t position, int32_t head) {
  return layer.pool.layout.Cell(layer.layer, layer.slots.ContextPages(slot)[position / kPageTokens], head);
}

__device__ __forceinline__ float LogitValue(RecordedLogit bits) { return __half2float(__ushort_as_half(bits)); }

// Unnormalised, and zero in the sink. Two stages compute it, which is quicker than passing it through memory.
__device__ inline Run PriorOfRun(const SelectorLayer& layer, const Chunk& chunk, int32_t position) {
  const int64_t cell = ContextCell(layer, chunk.job.slot, position, chunk.head);
  Run prior = Run::Load(&layer.pool.tags[KvLayout::TagOffset(cell, position % kPageTokens)].key_norm);
  const int32_t count = chunk.job.policy.NumCandidates(chunk.job.length);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int32_t candidate = position + i - chunk.job.policy.sink;
    prior[i] = candidate >= 0 ? UnnormalisedPrior(prior[i], candidate, count) : 0;
  }
  return prior;
}

inline LaunchShape SelectorShape(int32_t threads = kSelectorThreads) {
  return {dim3(kSelectorBlocks * Gpu().multiprocessors), threads};
}

// Writes `evidence` and `fusion_sums`.
void GatherEvidence(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream);
// Fusion, reach, soft-NMS and cross-head exclusivity: writes the final scores and `run_bins`.
void ScoreCandidates(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream);
// Top-K: writes the chosen positions. It first adds this layer to the rows' coverage, and applies `memory`.
void ChoosePositions(const SelectorLayer& layer, cudaStream_t stream);
// For the policies that have a summary. It follows packing, which clears the rest of the last page.
void Summarise(const SelectorLayer& layer, cudaStream_t stream);

}  // namespace sfi::cuda
