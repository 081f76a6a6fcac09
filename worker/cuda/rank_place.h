#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cuda/runtime.h"
#include "worker/ranks/collective.h"

namespace sfi::cuda {

struct RankPlace {
  int device;
  cudaStream_t stream;  // on which its exchanges are to be queued; it outlives them
};

// Makes the links, by rank, of ranks in which `replicas` neighbours hold the same KV head.
using RankLinker = std::function<absl::StatusOr<std::vector<RankLinks>>(std::span<const RankPlace>, int32_t replicas)>;

}  // namespace sfi::cuda
