#pragma once

#include <cstdint>
#include <map>

#include "worker/cuda/forward_pass.h"

namespace sfi::cuda {

// The forward pass of a step that has only decode rows, as one CUDA graph for each of a few batch sizes. A graph holds
// the layers twice, and the GPU picks one: a short step pays nothing for the Selector or a long step's larger grid.
class DecodeGraphs {
 public:
  DecodeGraphs(const ForwardPass& forward, const Step& step, int32_t max_rows, cudaStream_t stream);

  // Replays the smallest graph that holds `rows`.
  void Run(int32_t rows) const;

 private:
  using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  cudaStream_t stream_;
  std::map<int32_t, Executable> by_rows_;
};

}  // namespace sfi::cuda
