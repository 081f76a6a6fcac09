#pragma once

#include <cstdint>
#include <map>
#include <utility>

#include "worker/cuda/forward_pass.h"

namespace sfi::cuda {

using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// The forward pass of a step that has only decode rows, as one CUDA graph for each of a few batch sizes. A graph holds
// the layers twice, and the GPU picks one: a short step pays nothing for the Selector or a long step's larger grid.
class DecodeGraphs {
 public:
  DecodeGraphs(const ForwardPass& forward, const Step& step, int32_t max_rows, cudaStream_t stream);

  // Replays the smallest graph that holds `rows`.
  void Run(int32_t rows) const;

 private:
  cudaStream_t stream_;
  std::map<int32_t, ExecutableGraph> by_rows_;
};

// The same for a rank that is linked to others. NCCL cannot be captured inside a branch, so here the host picks.
// Capturing it takes all the ranks, of which one may fail to start, so a graph is made only after the first step that
// needs it.
class RankDecodeGraphs {
 public:
  // Keeps references.
  RankDecodeGraphs(const ForwardPass& forward, const RankExchanges& ranks, int32_t max_rows, cudaStream_t stream)
      : forward_(forward), ranks_(ranks), max_rows_(max_rows), stream_(stream) {}

  void Run(int32_t rows, bool heavy);

 private:
  const ForwardPass& forward_;
  const RankExchanges& ranks_;
  int32_t max_rows_;
  cudaStream_t stream_;
  std::map<std::pair<int32_t, bool>, ExecutableGraph> made_;
};

}  // namespace sfi::cuda
