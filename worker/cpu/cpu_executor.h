#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/worker_options.h"
#include "worker/model/model_weights.h"
#include "worker/step/executor.h"

namespace sfi {

// Copies the weights into memory of its own, so `weights` need not outlive the call. With a
// tensor_parallel_size above 1, the ranks share the cores.
absl::StatusOr<std::unique_ptr<Executor>> CreateCpuExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                            const ModelWeights& weights,
                                                            const LoadProgressCallback& on_progress);

}  // namespace sfi
