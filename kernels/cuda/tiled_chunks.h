#pragma once

#include <cstdint>

namespace sfi::cuda {

inline constexpr int32_t kChunkTileTokens = 32;

struct TiledChunk {
  int32_t slot;
  int32_t first_token;  // in the batch; each chunk begins where the one before it ends
  int32_t num_tokens;
  int32_t first_position;
  int32_t first_tile;
};

// A step's prefill chunks, cut into tiles for the layers that have no pages.
struct TiledChunks {
  const TiledChunk* chunks;  // on the device
  int32_t num_chunks;
  int32_t num_tiles;
  int32_t first_token;
  int32_t num_tokens;
};

}  // namespace sfi::cuda
