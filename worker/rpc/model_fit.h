#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "common/worker_options.h"
#include "worker/cpu/cpu_limits.h"
#include "worker/model/model_config.h"

// Whether a model can fit, from its config alone. These refuse only what cannot: an executor may find less memory
// free.
namespace sfi {

struct GpuMemory {
  std::string name;
  int64_t bytes = 0;
  // What a rank with this share of the model needs besides its weights and the KV of the context.
  std::function<int64_t(const WorkerOptions&, const ModelConfig& share, int32_t context, int64_t gpu_bytes)>
      buffer_bytes;
};

// The least tensor-parallel size at which each GPU holds its buffers and its share of the weights and of one context,
// unless the options let the context be cut. None if no size that divides the model is enough.
std::optional<int32_t> GpusNeeded(const WorkerOptions& options, const ModelConfig& config, const GpuMemory& gpu);

absl::Status CheckFitsGpus(const WorkerOptions& options, const ModelConfig& config, const GpuMemory& gpu);

absl::Status CheckFitsRam(const WorkerOptions& options, const ModelConfig& config, const HostMemory& ram);

}  // namespace sfi
