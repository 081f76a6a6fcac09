#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "worker/cuda/device_state.h"
#include "worker/ranks/collective.h"

namespace sfi::cuda {

// What one rank's forward pass exchanges with the others', queued on its stream. docs/models.md lists it.
class RankExchanges {
 public:
  // `threads` joins the same ranks in host memory.
  RankExchanges(const ModelConfig& config, const DeviceState& state, RankLinks links,
                std::unique_ptr<Collective> threads, cudaStream_t stream)
      : config_(config), state_(state), links_(std::move(links)), threads_(std::move(threads)), stream_(stream) {}

  // Waits for the other ranks' threads. They meet before and after they queue exchanges, and allocate nothing in
  // between: an allocation can wait for every GPU, and an exchange for the rank that allocates.
  void Meet() const { threads_->AllReduce({}); }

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
  RankLinks links_;
  std::unique_ptr<Collective> threads_;
  cudaStream_t stream_;
};

}  // namespace sfi::cuda
