#pragma once

#include <cstdint>

#include "kernels/cuda/decode_work.h"
#include "kernels/cuda/device_views.h"

namespace sfi::cuda {

// Where blocks that share a segment leave their results for the last of them to merge.
struct AttentionScratch {
  float* partials;    // [PartialFloats]
  int32_t* arrivals;  // [multiprocessors], zero between launches

  static constexpr int32_t kFloatsAfterHead = 4;  // a head's largest logit and its sum of weights, padded
  static int64_t PartialFloats(int32_t head_dim) {
    return int64_t{Gpu().multiprocessors} * 2 * kTileHeads * (head_dim + kFloatsAfterHead);
  }
};

// Logits of query head h of a row, in base-2 units, lie from here on. Each head has a place for every token of the
// row's pages.
SFI_HOST_DEVICE constexpr int64_t LogitOffset(int64_t scratch_token, int32_t length, int32_t num_heads, int32_t head) {
  return scratch_token * num_heads + int64_t{head} * RoundUp(length, kPageTokens);
}

struct DecodeLayer {
  KvPool pool;
  Slots slots;
  Step step;
  AttentionScratch scratch;
  HeadTransform transform;
  const Bf16* qkv;  // [row][query heads, key heads, value heads][head_dim], as projected
  Bf16* output;     // [row][num_heads][head_dim]
  float* logits;    // written for the rows that select
  int32_t num_heads;
  int32_t layer;
};

// Both gears, for all of the step's decode rows: norms and rotates, appends the new key and value to the cache, and
// attends to each row's list of pages.
void DecodeAttention(const DecodeLayer& layer, cudaStream_t stream);

}  // namespace sfi::cuda
