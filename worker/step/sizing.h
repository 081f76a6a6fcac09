#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/statusor.h"
#include "base/host_resources.h"
#include "common/worker_options.h"

namespace sfi {

// What a GPU worker sets aside of its grant, for the CUDA context, the graphs, and the code that loads at first use.
inline constexpr int64_t kGpuRuntimeBytes = int64_t{1} << 30U;

inline constexpr int32_t kMostHostPages = INT32_MAX / kPageTokens;

// The context length that the options ask for, before the pool's size is known. More than the model's is refused.
absl::StatusOr<int32_t> RequestedContext(const WorkerOptions& options, int32_t model_context);

// The context length to serve with a pool of `num_pages`. If `requested` does not fit, it is cut for `auto` and for a
// pool sized by hand with no length given. Otherwise the error names the flags to change.
absl::StatusOr<int32_t> FitContextToPool(const WorkerOptions& options, int32_t requested, int32_t num_pages);

// How many slot states of `state_bytes` each to keep for slots by default, and likewise for snapshots: a twentieth
// of the worker's memory, but from 2 to `most`.
inline int32_t StatesThatFit(int64_t granted_bytes, int64_t state_bytes, int32_t most) {
  return state_bytes == 0 ? most : static_cast<int32_t>(std::clamp<int64_t>(granted_bytes / 20 / state_bytes, 2, most));
}

inline bool HasGpuHostTier(const WorkerOptions& options) {
  return options.prefix_caching && options.kv_offloading_gib != 0.0;
}

// The most host memory that one GPU worker may take for evicted pages. By default the workers share a quarter of what
// is available. A size that the machine cannot hold is refused.
absl::StatusOr<int64_t> GpuHostTierBytes(const WorkerOptions& options, const HostMemory& ram);

}  // namespace sfi
