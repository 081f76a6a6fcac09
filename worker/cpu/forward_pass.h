#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/common/policy.h"
#include "kernels/cpu/delta_net.h"
#include "kernels/cpu/kv_pool.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/paged_attention.h"
#include "kernels/cpu/thread_pool.h"
#include "worker/cpu/cpu_weights.h"
#include "worker/cpu/layer_budgets.h"
#include "worker/cpu/mixture.h"
#include "worker/model/model_config.h"
#include "worker/ranks/collective.h"

namespace sfi {

// A selection in every layer.
struct RowSelection {
  AttentionRow queries;  // the part of a row whose tokens give the evidence, and whose length it selects at
  LayerBudgets* budgets = nullptr;
  bool adapts = false;                     // whether it updates the drifts
  std::optional<int32_t> outgoing_window;  // the window's start under the selection that it replaces
};

// A fast row whose packed buffers differ in size from layer to layer.
struct UnevenRow {
  size_t index = 0;  // in Batch::rows
  const LayerBudgets* budgets = nullptr;
};

// What a request keeps for the layers that have no pages.
struct RequestState {
  std::vector<DeltaHead> heads;  // by ModelConfig::FirstStateHead
  std::vector<float> rings;      // by ModelConfig::FirstRingElement, rounded to bf16
};

struct StateRow {
  DeltaRow tokens;
  RequestState* state = nullptr;
};

struct Batch {
  std::vector<int32_t> tokens;  // of all rows, in order
  std::vector<AttentionRow> rows;
  std::vector<StateRow> state_rows;  // the same rows
  std::vector<UnevenRow> uneven_rows;
  std::vector<RowSelection> selections;
  std::vector<int32_t> sampled_tokens;  // the indices in `tokens` that need logits, ascending
};

// One rank's share of the model on the CPU: bf16 weights, bf16 or FP8 KV, float activations. Every rank runs the same
// batch, and gets the whole model's logits. Buffers grow to the largest step so far.
class ForwardPass {
 public:
  ForwardPass(ModelConfig config, CpuWeights weights, KvPool pool, RankLinks links, ThreadPool& threads);

  // Writes the batch's KV and packed buffers. Returns logits [sampled token][vocabulary], valid until the next call.
  std::span<const float> Run(const Batch& batch);
  // After Run, for one of the batch's selections that has an outgoing view.
  float coverage(int32_t selection) const {
    return coverage_sums_[selection] / static_cast<float>(config_.num_kv_layers());
  }
  KvPool& pool() { return pool_; }

 private:
  // Where a token of the step keeps its KV.
  struct Place {
    int32_t position;
    int32_t page;
  };

  void Embed(const Batch& batch);
  void Attend(int32_t layer, const Batch& batch);
  void AttendToPages(int32_t layer, const Batch& batch);
  void PlanUnevenRows(int32_t kv_index, const Batch& batch);
  void Select(int32_t kv_index, const Batch& batch, const QueryBatch& queries);
  void AttendToWindow(int32_t layer, const Batch& batch);
  void TransformHeads(int32_t layer, int64_t token);
  void Recur(int32_t layer, const Batch& batch);
  void KeepSampledTokens(const Batch& batch, int64_t width);
  void RunMlp(int32_t index, float* sums);
  void RunDenseMlp(const CpuMlpWeights& mlp, std::span<const float> gate, float* sums);
  void RunNormedBranches(const CpuLayerWeights& layer, float* sums);
  // Adds the norm of the ranks' sum to `target`.
  void AddNormed(const std::vector<float>& gain, float* target, absl::FunctionRef<void(float* sums)> add_share);
  // Likewise to the residual, with a norm only if `gain` has elements.
  void AddToResidual(const std::vector<float>& gain, absl::FunctionRef<void(float* sums)> add_share);
  void ProjectToLogits();
  void Normalise(const std::vector<float>& weights);
  void ForEachToken(absl::FunctionRef<void(int64_t token)> task);

  ModelConfig config_;
  CpuWeights weights_;
  KvPool pool_;
  RankLinks links_;
  ThreadPool& threads_;
  MatMul matmul_;
  MlpActivator activator_;
  Mixture mixture_;
  PagedAttention attention_;

  std::vector<AttentionRow> layer_rows_;  // the batch's, as one layer sees them
  std::vector<float> coverage_sums_;      // by selection, over the layers
  int32_t num_tokens_ = 0;
  // Each has a row for every token.
  std::vector<Place> places_;
  std::vector<float> rotations_, local_rotations_;  // a cosine for each rotary pair, then the sines
  std::vector<float> residual_, normed_, qkv_, gates_, attended_, log_sums_, logits_;
  std::vector<float> own_logits_, gathered_logits_;  // only with several ranks
};

}  // namespace sfi
