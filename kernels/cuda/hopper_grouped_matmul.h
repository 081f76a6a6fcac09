#pragma once

#include "kernels/cuda/grouped_matmul.h"

// MultiplyGroups on Hopper, for weights in FP8 or 4-bit integers.
namespace sfi::cuda {

bool HasHopperGroupedProduct(const GroupedProduct& product);

void MultiplyGroupsOnHopper(const GroupedProduct& product, const TileList& tiles, cudaStream_t stream);

}  // namespace sfi::cuda
