#pragma once

#include "kernels/cuda/grouped_matmul.h"

// MultiplyGroups on Hopper, for weights in FP8 or 4-bit integers.
namespace sfi::cuda {

bool HasGroupedByWarpgroups(const GroupedProduct& product);

void MultiplyGroupsByWarpgroups(const GroupedProduct& product, const TileList& tiles, cudaStream_t stream);

}  // namespace sfi::cuda
