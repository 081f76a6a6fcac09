#pragma once

#include <cstdint>

#include "kernels/cuda/decode_work.h"
#include "kernels/cuda/device_views.h"

namespace sfi::cuda {

// Global memory for the split-KV merge: see decode_merge.cuh.
struct AttentionScratch {
  uint32_t* mailboxes;  // [Words], zero between launches

  static constexpr int32_t kWordsPerSlice = 8;  // four dimensions of a head, and its SoftmaxSums
  static int32_t MaxBlocks() { return kLongStepBlocks * Gpu().multiprocessors; }
  static int64_t Words(int32_t head_dim) {
    return int64_t{MaxBlocks()} * 2 * kTileHeads * (head_dim / 4) * kWordsPerSlice;
  }
};

inline constexpr int32_t kSoftmaxSumFloats = 4;

// Recorded logits are fp16, in base-2 units: that rounds less than their bf16 queries did, and writes beside
// attention's reads are dear. Each head has an entry for every token of the row's pages.
using RecordedLogit = uint16_t;

// Within a page, tokens i and i + 8 share a word, as they share a lane of attention.
SFI_HOST_DEVICE constexpr int32_t RecordedPlace(int32_t position) {
  return (position & ~15) | (position & 7) << 1 | (position >> 3 & 1);
}

// Of one query head's.
SFI_HOST_DEVICE constexpr int64_t LogitOffset(int64_t scratch_token, int32_t length, int32_t num_heads, int32_t head) {
  return scratch_token * num_heads + int64_t{head} * RoundUp(length, kPageTokens);
}

// A head's log-sum-exp, in base 2.
struct LogNormalisers {
  float candidates;
  float context;
};

// What attention records for the Selector, for each row that selects in this step.
struct RecordedAttention {
  RecordedLogit* logits;        // see LogitOffset. The layers of a batch follow each other.
  LogNormalisers* normalisers;  // [LayersPerLane][Step::max_samples][num_heads]
};

struct DecodeLayer {
  KvPool pool;
  Slots slots;
  Step step;
  AttentionScratch scratch;
  HeadTransform transform;
  const Bf16* qkv;  // [row][query heads, key heads, value heads][head_dim], as projected
  Bf16* output;     // [row][num_heads][head_dim]
  RecordedAttention recorded;
  int32_t num_heads;
  int32_t layer;

  // This layer's part of `recorded`.
  SFI_HOST_DEVICE RecordedAttention OwnRecord() const {
    const int64_t place = step.header->PlaceOfLayer(layer);
    return {recorded.logits + place * step.header->scratch_tokens * num_heads,
            recorded.normalisers + place * step.max_samples * num_heads};
  }
};

// Of one block. Heads of 512 need more than some GPUs have.
size_t DecodeSharedBytes(const KvPool& pool, int32_t num_heads);

// Attention, sparse or dense, for a step whose decode rows have one token each. The kernel also applies QK-norm and
// RoPE, and appends the new key and value to the cache. `may_be_long` must be true if StepHeader::is_long could be.
void DecodeAttention(const DecodeLayer& layer, bool may_be_long, cudaStream_t stream);

}  // namespace sfi::cuda
