#pragma once

#include <cstdint>

#include "worker/cuda/device_state.h"
#include "worker/ranks/collective.h"

namespace sfi::cuda {

// What one rank's forward pass exchanges with the others', queued on its stream. docs/models.md lists it.
class RankExchanges {
 public:
  // Keeps references.
  RankExchanges(const ModelConfig& config, const DeviceState& state, const RankLinks& links, cudaStream_t stream)
      : config_(config), state_(state), links_(links), stream_(stream) {}

  int32_t first_token() const;
  // One rank carries the residual from sum to sum. The others clear theirs, and add their shares to zero.
  bool carries_residual() const { return links_.all->rank() == 0; }

  void SumResidual(int32_t tokens) const;
  // Replaces this rank's logits with the whole vocabulary's.
  void GatherLogits(int32_t rows) const;
  SelectorExchanges ForSelection(const StepHeader& header) const;

 private:
  const ModelConfig& config_;
  const DeviceState& state_;
  const RankLinks& links_;
  cudaStream_t stream_;
};

}  // namespace sfi::cuda
