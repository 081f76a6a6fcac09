#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "common/worker_options.h"
#include "worker/cuda/rank_place.h"
#include "worker/model/model_weights.h"
#include "worker/step/executor.h"

namespace sfi {

// How many GPUs this process can use, or the reason why it can use none. That is FAILED_PRECONDITION if a driver is
// installed and is too old or broken.
absl::StatusOr<int> CountCudaDevices();

// Makes this GPU the calling thread's, and describes it.
absl::StatusOr<cudaDeviceProp> UseGpu(int device);

// Copies the weights to the worker's GPUs, and gives the rest of the granted memory to the page pool. Workers take the
// GPUs in order, one for each rank.
absl::StatusOr<std::unique_ptr<Executor>> CreateCudaExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                             const ModelWeights& weights,
                                                             const LoadProgressCallback& on_progress);

// The same with each rank's GPU named, and with any links. A single rank can do without a linker.
absl::StatusOr<std::unique_ptr<Executor>> CreateCudaRanks(const WorkerOptions& options, const ModelConfig& config,
                                                          const ModelWeights& weights,
                                                          const LoadProgressCallback& on_progress,
                                                          std::span<const int> devices, const cuda::RankLinker& link);

}  // namespace sfi
