#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "common/worker_options.h"

namespace sfi {

// The context length that the options ask for, before the pool's size is known. More than the model's is refused.
absl::StatusOr<int32_t> RequestedContext(const WorkerOptions& options, int32_t model_context);

// The context length to serve with a pool of `num_pages`. If `requested` does not fit, it is cut for `auto` and for a
// pool sized by hand with no length given. Otherwise the error names the flags to change.
absl::StatusOr<int32_t> FitContextToPool(const WorkerOptions& options, int32_t requested, int32_t num_pages);

}  // namespace sfi
