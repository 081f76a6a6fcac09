#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "kernels/common/selector_math.h"
#include "kernels/cuda/decode_attention.h"

// The Selector and the packing of one layer, or of the batch of layers that it ends, for all of a step's jobs. The
// host does not know how many there are, so each stage is a fixed grid that divides the chunks of candidates, and costs
// one empty launch if there are none.
namespace sfi::cuda {

inline constexpr int32_t kSelectorWarps = 8;  // of a block
inline constexpr int32_t kFusionSums = 5;     // the fields of FusionSums, in order
inline constexpr int32_t kRun = 8;            // neighbouring positions that one thread takes

// Arrays by position are [Job::scratch_token][KV head][position], those by run have one entry for kRun of these, and
// those by chunk are [job's chunk][KV head]. A decode row writes `roots` only for the runs that its summary samples,
// unless ranks must add them up.
struct SelectorScratch {
  float* roots;          // by position: the square root of the evidence
  float* spare;          // by position: see FinalScores and ChosenPositions
  float* scores;         // by position, before cross-head exclusivity
  uint16_t* run_bins;    // by run: the ScoreBin of its best candidate
  int32_t* listed_runs;  // by run: those that may hold a winner
  float2* prompt_stats;  // by chunk, then [group][kPromptQueries]: the largest logit and the sum of weights
  float* fusion_sums;    // by chunk, then [kSelectorWarps][kFusionSums]
  Fusion* fusions;       // by chunk, but only for each job's first

  SFI_HOST_DEVICE float* FinalScores(const Policy& policy) const { return policy.exclusivity != 0 ? spare : scores; }
  // Each head's, from its position 0 on. They replace whichever of the two does not hold the final scores.
  SFI_HOST_DEVICE int32_t* ChosenPositions(const Policy& policy) const {
    return reinterpret_cast<int32_t*>(policy.exclusivity != 0 ? scores : spare);
  }
  static constexpr int64_t MaxChunks(int64_t scratch_tokens, int32_t max_jobs) {
    return scratch_tokens / kSelectorChunk + Max(max_jobs, kMaxBatchedHeads);
  }
};

SFI_HOST_DEVICE constexpr int64_t PositionOffset(const SelectorJob& job, int32_t num_kv_heads, int32_t head) {
  return job.scratch_token * num_kv_heads + int64_t{head} * RoundUp(job.length, kPageTokens);
}

struct SelectorLayer {
  KvPool pool;
  Slots slots;
  Step step;
  SelectorScratch scratch;
  RecordedAttention recorded;
  const Bf16* queries;  // [batch token][query_stride], normed and rotated; null if no job ends a prefill
  int32_t query_stride;
  int32_t num_heads;
  int32_t layer;
};

// What a rank needs of the others to select as a single one would. Each call queues an exchange of device memory on
// the selection's stream, and is null if the step has no need of it.
struct SelectorExchanges {
  // For ranks that share a KV head, and so each have some of its queries.
  std::function<void(std::span<float> roots)> sum_over_replicas;
  // For exclusivity. Returns [rank][own.size()].
  std::function<const float*(std::span<const float> own)> gather_from_ranks;
  int64_t scratch_tokens = 0;  // see StepHeader
  int32_t ranks = 1;
  int32_t replicas = 1;

  bool any() const { return sum_over_replicas != nullptr || gather_from_ranks != nullptr; }
};

// Only this half reads `recorded` and `queries`.
void Select(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream);
void Pack(const SelectorLayer& layer, cudaStream_t stream);

inline void SelectAndPack(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream) {
  Select(layer, exchanges, stream);
  Pack(layer, stream);
}

}  // namespace sfi::cuda
