#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/policy.h"
#include "kernels/cpu/kv_pool.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/paged_attention.h"
#include "kernels/cpu/thread_pool.h"
#include "worker/cpu/cpu_weights.h"
#include "worker/model/model_config.h"

namespace sfi {

// A row that selects in every layer, from the queries of its last `num_queries` tokens.
struct RowSelection {
  int32_t row = 0;
  int32_t num_queries = 0;
  Policy policy;
};

struct Batch {
  std::vector<int32_t> tokens;  // of all rows, in order
  std::vector<AttentionRow> rows;
  std::vector<RowSelection> selections;
  std::vector<int32_t> sampled_rows;  // whose last tokens need logits
};

// The model on the CPU: bf16 weights, bf16 or FP8 KV, float activations. Buffers grow to the largest step so far.
class ForwardPass {
 public:
  ForwardPass(ModelConfig config, CpuWeights weights, KvPool pool, ThreadPool& threads);

  // Writes the batch's KV and packed buffers. Returns logits [sampled row][vocabulary], valid until the next call.
  std::span<const float> Run(const Batch& batch);

 private:
  // Where a token of the step keeps its KV.
  struct Place {
    int32_t position;
    int32_t page;
  };

  void Embed(const Batch& batch);
  void Attend(int32_t layer, const Batch& batch);
  void RotateAndCache(int32_t layer, int64_t token);
  void KeepSampledTokens(const Batch& batch);
  void Normalise(const std::vector<float>& weights);
  void ForEachToken(absl::FunctionRef<void(int64_t token)> task);

  ModelConfig config_;
  CpuWeights weights_;
  KvPool pool_;
  ThreadPool& threads_;
  MatMul matmul_;
  PagedAttention attention_;

  int32_t num_tokens_ = 0;
  // Each has a row for every token.
  std::vector<Place> places_;
  std::vector<float> rotations_;  // head_dim / 2 cosines, then as many sines
  std::vector<float> residual_, normed_, qkv_, attended_, activated_, logits_;
};

}  // namespace sfi
