#pragma once

#include <cstdint>

#include "common/worker_options.h"
#include "worker/cuda/blas.h"
#include "worker/cuda/device_state.h"
#include "worker/cuda/host_tier.h"
#include "worker/model/model_config.h"

// What a rank's batches may hold, and what that costs in GPU memory. `config` is the rank's share of the model.
namespace sfi::cuda {

// Rows that share a prefix add up to more tokens than the pool holds, and each needs scratch of its own.
inline constexpr int64_t kSelectorTokensPerPoolToken = 4;

// The limits that do not depend on the size of the pool. `gpu_bytes` is all of the GPU's memory.
WorkerLimits BatchLimits(const WorkerOptions& options, const ModelConfig& config, int32_t max_model_len,
                         int64_t gpu_bytes);

// The Selector's scratch that comes with each page of the pool.
int64_t ScratchBytesPerPage(const WorkerOptions& options, const ModelConfig& config);

// All that a rank allocates before its weights and its pool.
struct FixedBuffers {
  FixedBuffers(const WorkerOptions& options, const ModelConfig& config, const WorkerLimits& limits, bool is_linked,
               DeviceArena& memory, cudaStream_t stream);

  DeviceState state;
  TransferStaging staging;  // only with a host tier
  Blas blas;
};

// What the current GPU would hold besides the weights and the KV, with a pool of just one context. Allocates nothing.
int64_t BufferBytes(const WorkerOptions& options, const ModelConfig& config, int32_t context, int64_t gpu_bytes);

}  // namespace sfi::cuda
