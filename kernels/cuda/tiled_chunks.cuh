#pragma once

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/tiled_chunks.h"

namespace sfi::cuda {

__device__ inline TiledChunk ChunkOfTile(const TiledChunks& tiled, int32_t tile) {
  return tiled.chunks[LastAtMost(tiled.num_chunks, tile, [&](int32_t i) { return tiled.chunks[i].first_tile; })];
}

}  // namespace sfi::cuda
