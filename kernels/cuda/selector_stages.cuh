#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/selector.h"

// What the Selector's stages share. They run beside the next layers' kernels, which leave a multiprocessor about 12 KB
// of shared memory, so they keep to that.
namespace sfi::cuda {

inline constexpr int kSelectorThreads = 256;
inline constexpr int kSelectorWarps = kSelectorThreads / kWarpSize;
inline constexpr int kCandidatesPerThread = CeilDiv(kSelectorChunk, kSelectorThreads);

// One KV head's chunk of one job's candidates.
struct Chunk {
  SelectorJob job;
  int32_t job_index;
  int32_t head;
  int32_t index;  // within the job
  int32_t num_chunks;
  int32_t num_candidates;
  int32_t first;  // its first candidate
  int32_t size;
  int32_t num_kv_heads;

  // Into the arrays by chunk.
  __device__ int64_t Entry(int32_t chunk) const { return int64_t{job.first_chunk + chunk} * num_kv_heads + head; }
  // Into the arrays by candidate, of the job's candidate 0.
  __device__ int64_t Candidates() const { return CandidateOffset(job, num_kv_heads, head); }
  __device__ bool IsFromPrompt() const { return job.first_query >= 0; }
};

template <typename Work>
__device__ void ForEachChunk(const SelectorLayer& layer, Work work) {
  const StepHeader header = *layer.step.header;
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  for (int32_t item = blockIdx.x; item < header.num_chunks * kv_heads; item += gridDim.x) {
    Chunk chunk;
    chunk.num_kv_heads = kv_heads;
    chunk.head = item % kv_heads;
    chunk.job_index =
        LastAtMost(header.num_jobs, item / kv_heads, [&](int32_t index) { return layer.step.jobs[index].first_chunk; });
    chunk.job = layer.step.jobs[chunk.job_index];
    chunk.index = item / kv_heads - chunk.job.first_chunk;
    chunk.num_candidates = chunk.job.policy.NumCandidates(chunk.job.length);
    chunk.num_chunks = CeilDiv(chunk.num_candidates, kSelectorChunk);
    chunk.first = chunk.index * kSelectorChunk;
    chunk.size = Min(chunk.num_candidates - chunk.first, kSelectorChunk);
    work(chunk);
  }
}

// Candidate i of this thread within a chunk, when neighbouring threads take neighbouring candidates.
__device__ __forceinline__ int32_t Strided(int i) { return i * kSelectorThreads + static_cast<int32_t>(threadIdx.x); }

__device__ inline int64_t ContextCell(const SelectorLayer& layer, int32_t slot, int32_t position, int32_t head) {
  return layer.pool.layout.Cell(layer.layer, layer.slots.ContextPages(slot)[position / kPageTokens], head);
}

inline LaunchShape SelectorShape() { return {dim3(4 * Gpu().multiprocessors), kSelectorThreads}; }

// Writes `evidence`, `prior` and `fusion_sums`.
void GatherEvidence(const SelectorLayer& layer, cudaStream_t stream);
// Fusion, reach and soft-NMS: writes `scores`.
void ScoreCandidates(const SelectorLayer& layer, cudaStream_t stream);
// Cross-head exclusivity and top-K: writes the final scores, and the chosen positions into the packed pages' tags.
void ChoosePositions(const SelectorLayer& layer, cudaStream_t stream);

}  // namespace sfi::cuda
