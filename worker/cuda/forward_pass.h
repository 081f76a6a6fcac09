#pragma once

#include <array>
#include <cstdint>

#include "kernels/cuda/token_ops.h"
#include "worker/cuda/device_state.h"
#include "worker/cuda/device_weights.h"
#include "worker/cuda/prefill_batch.h"
#include "worker/cuda/projector.h"
#include "worker/cuda/rank_exchanges.h"

namespace sfi::cuda {

// What the host knows of a step. Which rows are slow, and how long they are, only the GPU knows.
struct BatchShape {
  // If the step has nothing else, these may be padded past the step's own.
  int32_t decode_rows = 0;
  int32_t decode_tokens = 0;
  int32_t sampling_rows = 0;  // decode tokens, and the chunks that end a prefill
  bool is_wide = false;       // see kMaxColumns
  const PrefillBatch* prefill = nullptr;
  bool may_be_long = true;  // see StepHeader::is_long
  bool may_select = false;
  bool batches_all_layers = false;  // see StepWeight
  bool prompt_selects = false;
  SelectorExchanges selector_exchanges{};

  int32_t num_tokens() const { return prefill != nullptr ? prefill->end_token() : decode_tokens; }
  bool may_be_padded() const { return prefill == nullptr; }
};

// Queues the model's kernels on a stream, from the step that BeginStep planned to the logits. Graphs can capture it.
class ForwardPass {
 public:
  // Keeps references to all but `overlap_selection`. `ranks` is null if this one has the whole model.
  ForwardPass(const ModelConfig& config, const DeviceWeights& weights, const DeviceState& state, const Blas& blas,
              const RankExchanges* ranks, cudaStream_t stream, bool overlap_selection);

  // Comes before Run in a step with decode rows.
  void FindEchoes(int32_t decode_rows) const;
  void Run(const BatchShape& batch) const;

 private:
  struct SelectorLane {
    // Without priority its blocks would wait behind attention, which fills the GPU.
    Stream stream = CreateStream(/*priority=*/-1);
    Event selected = CreateEvent();
    Event packed = CreateEvent();
  };

  // Whether the step is small enough for our fused products. Other steps use cuBLAS, with separate norm kernels.
  bool IsFused(const BatchShape& batch) const;
  void EmbedTokens(const BatchShape& batch, const Bf16* deferred_gain) const;
  void SumOverRanks(const BatchShape& batch) const;
  Start StartAfterSum() const;
  // With sandwich norms, what is still to be added to the trunk: the embedding, or the last layer's MLP.
  Branch BranchBefore(int32_t layer) const;
  RmsNorm NormOf(const BatchShape& batch, float* input, const Bf16* gain) const;
  void NormaliseResidual(const BatchShape& batch, const Branch& branch, const Bf16* gain, int32_t tokens,
                         const StepRow* gather = nullptr) const;
  // These two give a product's input in the order of its matrix's columns.
  Bf16* InputOf(const BatchShape& batch, const WeightMatrix& weights, Bf16* input) const;
  DeferredNorm NormedInputOf(const BatchShape& batch, const WeightMatrix& weights) const;
  void Project(const BatchShape& batch, const WeightMatrix& weights, const Bf16* bias, Bf16* output) const;
  void RunAttention(const BatchShape& batch, int32_t layer) const;
  void Recur(const BatchShape& batch, int32_t layer) const;
  HeadTransform TransformOf(int32_t layer) const;
  void AttendToPages(const BatchShape& batch, int32_t layer, int32_t kv_index) const;
  void AttendToWindow(const BatchShape& batch, int32_t layer) const;
  void AddToResidual(const BatchShape& batch, const WeightMatrix& weights, Bf16* input, const Bf16* next_gain) const;
  void ProjectToLogits(const BatchShape& batch, const WeightMatrix& weights, int32_t tokens, float* logits) const;
  void RunMlp(const BatchShape& batch, int32_t index, const Bf16* next_gain) const;
  void RunNormedBranches(const BatchShape& batch, int32_t index, const Bf16* next_gain) const;
  void ProjectAndGate(const BatchShape& batch, const WeightMatrix& gate_up, Activation activation) const;
  // Follows the router's product.
  void RunExperts(const BatchShape& batch, const DeviceLayer& layer, Activation activation,
                  const Bf16* next_gain) const;
  void ComputeLogits(const BatchShape& batch) const;
  bool SelectsAfter(const BatchShape& batch, int32_t kv_index) const;
  bool OverlapsSelection(const BatchShape& batch) const;
  void StartSelection(const BatchShape& batch, int32_t kv_index) const;
  void AwaitSelection(const BatchShape& batch, int32_t kv_index) const;
  void AwaitPacking(const BatchShape& batch) const;

  const ModelConfig& config_;
  const DeviceWeights& weights_;
  const DeviceState& state_;
  Projector projector_;
  const RankExchanges* ranks_;
  cudaStream_t stream_;
  int32_t most_fused_tokens_;
  bool overlaps_selection_;
  Event attended_ = CreateEvent();
  std::array<SelectorLane, kSelectorLanes> lanes_;
};

}  // namespace sfi::cuda
