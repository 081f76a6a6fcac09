#pragma once

#include "worker/cuda/rank_place.h"

namespace sfi {

// A RankLinker for ranks on one GPU, which NCCL refuses. Its exchanges go through the host, so no graph can hold them.
absl::StatusOr<std::vector<RankLinks>> LinkOnSharedGpu(std::span<const cuda::RankPlace> places, int32_t replicas);

}  // namespace sfi
