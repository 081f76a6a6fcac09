#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "base/host_resources.h"
#include "common/worker_options.h"
#include "worker/model/model_weights.h"

namespace sfi {

// Fills in what the options leave open, for a machine whose memory all workers share.
// The pool takes half of what the weights leave, since other programs run here too. It takes more only to hold one
// whole context, and never more than gpu_memory_utilization allows. CheckDivides must have passed.
absl::StatusOr<WorkerLimits> ChooseCpuLimits(const WorkerOptions& options, const ModelConfig& config,
                                             const ModelWeights& weights, const HostMemory& ram);

}  // namespace sfi
