#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/worker_options.h"
#include "worker/model/model_weights.h"
#include "worker/step/executor.h"

namespace sfi {

// How many GPUs this process can use, or the reason why it can use none.
absl::StatusOr<int> CountCudaDevices();

// Copies the weights to GPU `options.worker_index`, and gives the rest of the granted memory to the page pool.
absl::StatusOr<std::unique_ptr<Executor>> CreateCudaExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                             const ModelWeights& weights,
                                                             const LoadProgressCallback& on_progress);

}  // namespace sfi
