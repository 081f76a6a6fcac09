#pragma once

#include <cstdint>
#include <map>
#include <tuple>

#include "worker/cuda/forward_pass.h"

namespace sfi::cuda {

using ExecutableGraph = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

// The forward pass of a step that has only decode rows of one token, as one CUDA graph for each of a few batch sizes. A
// graph holds the layers once for each StepWeight, and the GPU picks one: a short step pays nothing for the Selector or
// a long step's larger grid.
class DecodeGraphs {
 public:
  DecodeGraphs(const ForwardPass& forward, const DeviceState& state, int32_t max_rows, cudaStream_t stream);

  // Replays the smallest graph that holds `rows`.
  void Run(int32_t rows) const;

 private:
  cudaStream_t stream_;
  std::map<int32_t, ExecutableGraph> by_rows_;
};

// For the other steps that have only decode rows. Here the host picks the graph, and makes each after the first step
// that needs it. Wide steps have many shapes, of which a worker meets few. And a rank that is linked to others cannot
// capture NCCL inside a branch, nor at its start, since capturing takes all the ranks and one may fail to start.
class LateGraphs {
 public:
  // Keeps references to `forward` and `ranks`, which is null if this one has the whole model.
  LateGraphs(const ForwardPass& forward, const RankExchanges* ranks, const WorkerLimits& limits, cudaStream_t stream);

  void Run(BatchShape batch);

 private:
  const ForwardPass& forward_;
  const RankExchanges* ranks_;
  int32_t max_rows_;
  int32_t max_tokens_;
  cudaStream_t stream_;
  std::map<std::tuple<int32_t, bool, bool>, ExecutableGraph> made_;  // by tokens, is_wide and may_select
};

}  // namespace sfi::cuda
