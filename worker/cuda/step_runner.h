#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/cuda/begin_step.h"
#include "worker/cuda/decode_graphs.h"
#include "worker/step/executor.h"

namespace sfi::cuda {

// Turns plans into work on one stream, and what the GPU wrote back into results. Submit waits for the GPU only after a
// step has outgrown its pinned memory, or on a linked rank: the sizes of exchanges must be known on the host.
class StepRunner {
 public:
  // Keeps references to all but `options` and `limits`. `ranks` is null if this one has the whole model.
  StepRunner(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
             const DeviceWeights& weights, const DeviceState& state, const Blas& blas, const RankExchanges* ranks,
             cudaStream_t stream);
  ~StepRunner();
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;

  void Submit(const StepPlan& plan);
  void SupplyMasks(std::span<const uint32_t> masks);
  StepResult Collect();

 private:
  // The little that the host must remember of a slot.
  struct SlotInfo {
    Policy policy;
    int32_t prompt_length = 0;
    int32_t prefill_length = 0;
    bool return_logits = false;
    bool scores_prompt = false;
  };
  struct PendingRow {
    int32_t slot;
    DecodeMode mode = DecodeMode::kTriggered;
    int32_t num_samples = 1;
    int32_t first_output = -1;  // negative for a chunk that samples nothing
    std::span<float> logits;    // [its outputs][vocab_size], if the request asked
  };
  struct PendingStep {
    PinnedArena memory;            // its inputs and outputs
    std::vector<PendingRow> rows;  // in the plan's order
    std::span<RowOutput> outputs;  // by StepRow
    BatchShape batch;
    size_t awaited_masks = 0;
    Event finished = CreateEvent();
  };

  void CopyState(const BlockCopy& copy) const;
  void StartSlot(const SlotStart& start, PinnedArena& memory);
  std::span<TableEntry> ListTableEntries(const StepPlan& plan, PinnedArena& memory) const;
  // Puts the plan's rows in the order of StepRow, and describes them in `step` too.
  std::span<PlannedRow> ListRows(const StepPlan& plan, PendingStep& step) const;
  int32_t CountSamples(const PrefillChunk& chunk) const;
  // Numbers the masks in the order of SupplyMasks, and returns how many there are.
  static size_t AssignMasks(const StepPlan& plan, const PendingStep& step, std::span<PlannedRow> rows);
  void Forward(const StepPlan& plan, BatchShape batch, PinnedArena& memory);
  // Waits until the GPU has planned the latest step.
  StepHeader ReadHeader(PinnedArena& memory) const;
  void SampleRows(PendingStep& step) const;
  RowResult ResultOf(const PendingRow& row, std::span<const RowOutput> outputs) const;

  const ModelConfig& config_;
  const DeviceState& state_;
  const RankExchanges* ranks_;
  cudaStream_t stream_;
  ForwardPass forward_;
  std::optional<DecodeGraphs> graphs_;
  std::optional<LateGraphs> late_graphs_;
  int32_t max_drafts_;
  int64_t batching_tokens_;  // see StepInput. Ranks exchange one layer's evidence at a time.
  std::vector<SlotInfo> slots_;
  std::array<PendingStep, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
};

}  // namespace sfi::cuda
