#pragma once

#include <cstdint>

#include "kernels/cuda/weight_matrix.h"

// Products of several matrices, each with a group of tokens whose size only the GPU knows. A matrix with no tokens is
// not read. Gathering the tokens, the weights' scales and the gate are fused in.
namespace sfi::cuda {

// Some tokens of one group. Its matrix is read once for them.
struct TokenTile {
  int32_t group;
  int32_t first;  // row of the output
  int32_t count;
};

// How many tokens a tile may have. Small tiles stream weights best, and large ones multiply best.
enum class TileSize : uint8_t { kSmall = 16, kMedium = 64, kLarge = 128 };

struct TileList {
  const TokenTile* tiles = nullptr;
  const int32_t* count = nullptr;
  int32_t capacity = 0;
  TileSize size = TileSize::kSmall;
  int32_t groups = 1;  // how many matrices there are
};

enum class GroupedEnding : uint8_t {
  kStore,        // in bf16
  kGate,         // silu(gate) * up in bf16, where the gate's rows lie above the up projection's
  kGeluGate,     // likewise with Activation::kGelu
  kClampedGate,  // Activation::kClamped, in bf16
  kAdd,          // to floats
};

struct GroupedProduct {
  WeightMatrix weights;  // the first group's; the others' follow it, as do their scales
  const Bf16* input;     // [input row][inputs]
  void* output;          // [row][outputs, or with a gate half as many]
  GroupedEnding ending;
  const int32_t* input_rows = nullptr;  // by row; null if they are the same
  const float* input_scales = nullptr;  // by input row; null for ones
  const Bf16* biases = nullptr;         // [group][outputs], or null
  // The kernel before is a grouped product with the same tiles, so this one can fetch its weights while that runs.
  bool follows_product = false;
};

void MultiplyGroups(const GroupedProduct& product, const TileList& tiles, cudaStream_t stream);

// The same for one matrix and its first `tokens` rows, of which there are at most TileSize::kMedium.
void MultiplyOneGroup(const GroupedProduct& product, int32_t tokens, cudaStream_t stream);

}  // namespace sfi::cuda
