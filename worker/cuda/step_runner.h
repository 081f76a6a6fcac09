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

// Turns plans into work on one stream, and what the GPU wrote back into results. Submit never waits for the GPU.
class StepRunner {
 public:
  // Keeps references to all but `options` and `limits`.
  StepRunner(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
             const DeviceWeights& weights, const DeviceState& state, const Blas& blas, cudaStream_t stream);
  ~StepRunner();
  StepRunner(const StepRunner&) = delete;
  StepRunner& operator=(const StepRunner&) = delete;

  void Submit(const StepPlan& plan);
  StepResult Collect();

 private:
  // The little that the host must remember of a slot.
  struct SlotInfo {
    Policy policy;
    int32_t prefill_length = 0;
    bool return_logits = false;
  };
  struct PendingRow {
    int32_t slot;
    const RowOutput* output = nullptr;  // null for a chunk that samples nothing
    std::span<float> logits;
  };
  struct PendingStep {
    PinnedArena memory;  // its inputs and outputs
    std::vector<PendingRow> rows;
    Event finished = CreateEvent();
  };

  void StartSlot(const SlotStart& start, PinnedArena& memory);
  StepInput DescribeStep(const StepPlan& plan, PinnedArena& memory) const;
  void RunWithPrefill(const StepPlan& plan, int32_t sampling_rows, PinnedArena& memory) const;
  void RunDecodeOnly(const StepPlan& plan) const;
  void SampleRows(const StepPlan& plan, int32_t sampling_rows, PendingStep& step) const;
  bool EndsPrefill(const PrefillChunk& chunk) const { return chunk.end == slots_[chunk.slot].prefill_length; }
  bool AnyDecodeRowIsSparse(const StepPlan& plan) const;

  const ModelConfig& config_;
  const DeviceState& state_;
  cudaStream_t stream_;
  ForwardPass forward_;
  std::optional<DecodeGraphs> graphs_;
  std::vector<SlotInfo> slots_;
  std::array<PendingStep, kMaxStepsInFlight> steps_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
};

}  // namespace sfi::cuda
