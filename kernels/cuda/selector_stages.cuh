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

inline constexpr int kSelectorThreads = kSelectorWarps * kWarpSize;
inline constexpr int kSelectorBlocks = 4;  // for each multiprocessor
static_assert(kSelectorChunk <= kRun * kSelectorThreads && kSelectorChunk % kPageTokens == 0);

// A job in one layer. Its scratch_token and first_chunk also count the earlier layers of the batch.
struct LayerJob : SelectorJob {
  int32_t layer;
  const LogNormalisers* normalisers;  // [num_heads]
};

// The jobs of a launch, layer by layer. There are none if its layer leaves them to a later one.
class JobList {
 public:
  __device__ explicit JobList(const SelectorLayer& launch) : launch_(launch), header_(*launch.step.header) {
    const int32_t place = header_.PlaceOfLayer(launch.layer);
    const bool is_last = launch.layer + kSelectorLanes >= launch.pool.layout.num_layers;
    num_layers_ = is_last || place + 1 == header_.batched_layers ? place + 1 : 0;
  }

  __device__ int32_t NumJobs() const { return num_layers_ * header_.num_jobs; }
  __device__ int32_t NumChunks() const { return num_layers_ * header_.num_chunks; }

  __device__ LayerJob operator[](int32_t index) const { return At(index / header_.num_jobs, index % header_.num_jobs); }
  __device__ LayerJob OfChunk(int32_t chunk) const {
    const auto first_chunk = [this](int32_t index) { return launch_.step.jobs[index].first_chunk; };
    return At(chunk / header_.num_chunks, LastAtMost(header_.num_jobs, chunk % header_.num_chunks, first_chunk));
  }

 private:
  __device__ LayerJob At(int32_t place, int32_t index) const {
    const int32_t layer = launch_.layer - (num_layers_ - 1 - place) * kSelectorLanes;
    LayerJob job{launch_.step.OfLayer(layer).jobs[index], layer};
    job.scratch_token += place * header_.scratch_tokens;
    job.first_chunk += place * header_.num_chunks;
    job.normalisers = launch_.recorded.normalisers + (place * launch_.step.max_samples + job.row) * launch_.num_heads;
    return job;
  }

  const SelectorLayer& launch_;
  StepHeader header_;
  int32_t num_layers_;
};

// One KV head's chunk of one job's positions.
struct Chunk {
  LayerJob job;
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

// A block takes a range of the chunks and heads. It calls work(chunk, shared) for each, where `shared` is what
// prepare(chunk) gave for the first of its heads with the same positions.
template <typename Prepare, typename Work>
__device__ void ForEachChunk(const SelectorLayer& layer, Prepare prepare, Work work) {
  const JobList jobs(layer);
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  const int32_t per_block = CeilDiv<int32_t>(jobs.NumChunks() * kv_heads, gridDim.x);
  int32_t item = blockIdx.x * per_block;
  const int32_t end_item = Min(item + per_block, jobs.NumChunks() * kv_heads);
  while (item < end_item) {
    Chunk chunk{.job = jobs.OfChunk(item / kv_heads), .head = item % kv_heads, .num_kv_heads = kv_heads};
    chunk.index = item / kv_heads - chunk.job.first_chunk;
    chunk.first = chunk.index * kSelectorChunk;
    chunk.end = Min(chunk.first + kSelectorChunk, chunk.job.EndCandidate());
    const auto shared = prepare(chunk);
    for (; chunk.head < kv_heads && item < end_item; ++chunk.head, ++item) work(chunk, shared);
  }
}

template <typename Work>
__device__ void ForEachChunk(const SelectorLayer& layer, Work work) {
  ForEachChunk(
      layer, [](const Chunk&) { return 0; }, [&](const Chunk& chunk, int) { work(chunk); });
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
  float best = -INFINITY;
#pragma unroll
  for (int i = 0; i < kRun; ++i) best = position + i < sink ? best : fmaxf(best, run[i]);
  return ScoreBin(ScoreKey(sink, position + kRun - 1, best));
}

__device__ inline void StoreScores(const SelectorLayer& layer, const Chunk& chunk, int32_t position, const Run& run,
                                   float* scores) {
  run.Store(scores + chunk.Offset(position));
  layer.scratch.run_bins[chunk.Offset(position) / kRun] = RunBin(chunk.job.policy.sink, position, run);
}

__device__ inline int32_t GroupSize(const SelectorLayer& layer) {
  return layer.num_heads / layer.pool.layout.num_kv_heads;
}

__device__ inline int64_t ContextCell(const SelectorLayer& layer, const LayerJob& job, int32_t position, int32_t head) {
  return layer.pool.layout.Cell(job.layer, layer.slots.ContextPages(job.slot)[position / kPageTokens], head);
}

__device__ __forceinline__ float LogitValue(RecordedLogit bits) { return __half2float(__ushort_as_half(bits)); }

struct alignas(16) PageOfLogits {
  uint32_t at[kRun];
};

// The square root of a decode row's evidence: the sum, over the head's queries, of the root of each probability.
__device__ inline Run RootsFromAttention(const SelectorLayer& layer, const Chunk& chunk, int32_t position) {
  const LayerJob& job = chunk.job;
  const int32_t first_head = chunk.head * GroupSize(layer);
  Run roots{};
#pragma unroll 2
  for (int32_t head = first_head; head < first_head + GroupSize(layer); ++head) {
    // A run is one half of each word of its page.
    const auto words = *reinterpret_cast<const PageOfLogits*>(
        layer.recorded.logits + LogitOffset(job.scratch_token, job.length, layer.num_heads, head) +
        position / kPageTokens * kPageTokens);
    Run logits;
#pragma unroll
    for (int i = 0; i < kRun; ++i) logits[i] = LogitValue(words.at[i] >> (position % kPageTokens == 0 ? 0 : 16));
    const float normaliser = job.normalisers[head].candidates;
#pragma unroll
    for (int i = 0; i < kRun; ++i) roots[i] += Exp2(0.5F * (logits[i] - normaliser));
  }
  return roots;
}

// Unnormalised. Two stages compute it from a decode row's logits, since a write costs several reads.
__device__ inline Run EvidenceOfRun(const SelectorLayer& layer, const Chunk& chunk, int32_t position, bool has_roots) {
  Run evidence = has_roots || chunk.IsFromPrompt() ? Run::Load(layer.scratch.roots + chunk.Offset(position))
                                                   : RootsFromAttention(layer, chunk, position);
#pragma unroll
  for (int i = 0; i < kRun; ++i) evidence[i] = position + i >= chunk.job.policy.sink ? evidence[i] * evidence[i] : 0;
  return evidence;
}

// The prior of a run's positions: unnormalised, and zero in the sink. Two stages compute it, which is quicker than
// passing it through memory.
class RunPrior {
 public:
  RunPrior() = default;
  __device__ RunPrior(const SelectorLayer& layer, const LayerJob& job, int32_t position)
      : tags_(layer.pool.tags + KvLayout::TagOffset(ContextCell(layer, job, position, 0), position % kPageTokens)) {
    const int32_t count = job.policy.NumCandidates(job.length);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      const int32_t candidate = position + i - job.policy.sink;
      of_positions_[i] = candidate >= 0 ? PositionPrior(candidate, count) : 0;
    }
  }

  __device__ bool Exists() const { return tags_ != nullptr; }
  __device__ Run OfHead(int32_t head) const {
    Run prior = Run::Load(&tags_[head * kPageTokens].key_norm);
#pragma unroll
    for (int i = 0; i < kRun; ++i) prior[i] = UnnormalisedPrior(prior[i], of_positions_[i]);
    return prior;
  }

 private:
  const TokenTag* tags_ = nullptr;  // of the first head
  Run of_positions_{};
};

inline LaunchShape SelectorShape(int32_t threads = kSelectorThreads) {
  return {dim3(kSelectorBlocks * Gpu().multiprocessors), threads};
}

// For a stage in which a block takes one KV head of one job.
inline LaunchShape HeadwiseShape(int32_t threads) {
  return {dim3(Max(Gpu().multiprocessors, kMaxBatchedHeads)), threads};
}

// Writes `roots` and `fusions`.
void GatherEvidence(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream);
// Fusion, reach, soft-NMS and cross-head exclusivity: writes the final scores and `run_bins`.
void ScoreCandidates(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream);
// Top-K: writes the chosen positions. It first adds this layer to the rows' coverage, and applies `memory`.
void ChoosePositions(const SelectorLayer& layer, cudaStream_t stream);
// For the policies that have a summary. It follows packing, which clears the rest of the last page.
void Summarise(const SelectorLayer& layer, cudaStream_t stream);

}  // namespace sfi::cuda
