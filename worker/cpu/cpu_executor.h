#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/worker_options.h"
#include "worker/model/model_weights.h"
#include "worker/step/executor.h"

namespace sfi {

// Copies the weights into memory of its own, so `weights` need not outlive the call.
absl::StatusOr<std::unique_ptr<Executor>> CreateCpuExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                            const ModelWeights& weights,
                                                            const LoadProgressCallback& on_progress);

}  // namespace sfi
