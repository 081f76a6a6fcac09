#pragma once

#include "worker/cuda/rank_place.h"

namespace sfi::cuda {

// For a process that is to have several ranks: before its first thread and its first call of CUDA.
void SetEnvironmentForNccl();

// OK, or why NCCL cannot be loaded. It is loaded on demand, so that a model on one GPU does without it.
absl::Status NcclAvailable();

// A RankLinker for ranks that each have a GPU of their own. Graphs can capture its exchanges.
absl::StatusOr<std::vector<RankLinks>> LinkWithNccl(std::span<const RankPlace> places, int32_t replicas);

}  // namespace sfi::cuda
