#pragma once

#include <cstdint>

#include "kernels/cuda/device_views.h"

// The Selector and the packing of one layer, for all of a step's jobs. The host does not know how many there are, so
// each stage is a fixed grid that strides over the chunks of candidates, and costs one empty launch if there are none.
namespace sfi::cuda {

inline constexpr int32_t kFusionSums = 5;             // the fields of FusionSums, in order
inline constexpr int32_t kTopKStateWords = 2048 + 4;  // a histogram, the threshold so far, and an arrival counter

// Arrays by candidate are [Job::scratch_token][KV head][candidate], and those by chunk [job's chunk][KV head].
struct SelectorScratch {
  float* evidence;       // by candidate; the final scores replace it
  float* prior;          // by candidate
  float* scores;         // by candidate, before cross-head exclusivity
  float2* row_stats;     // by chunk, then [group][kPromptQueries]: the largest logit and the sum of weights
  float* fusion_sums;    // by chunk, then [kFusionSums]
  int2* chunk_counts;    // by chunk: scores above the threshold, and equal to it
  int32_t* top_k_state;  // [job][KV head][kTopKStateWords], zeroed once

  static constexpr int64_t MaxChunks(int64_t scratch_tokens, int32_t max_jobs) {
    return scratch_tokens / kSelectorChunk + max_jobs;
  }
};

SFI_HOST_DEVICE constexpr int64_t CandidateOffset(const SelectorJob& job, int32_t num_kv_heads, int32_t head) {
  return job.scratch_token * num_kv_heads + int64_t{head} * RoundUp(job.length, kPageTokens);
}

struct SelectorLayer {
  KvPool pool;
  Slots slots;
  Step step;
  SelectorScratch scratch;
  const float* logits;  // as DecodeAttention left them
  const Bf16* queries;  // [batch token][query_stride], normed and rotated; null if no job ends a prefill
  int32_t query_stride;
  int32_t num_heads;
  int32_t layer;
};

void SelectAndPack(const SelectorLayer& layer, cudaStream_t stream);

}  // namespace sfi::cuda
