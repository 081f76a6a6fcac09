#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/kv_layout.h"
#include "kernels/cuda/runtime.h"

// Causal attention of prefill chunks over their slots' pages, by FlashInfer's kernels.
namespace sfi::cuda {

enum class PrefillKernel : uint8_t { kHopper, kPortable };

// kHopper if this build and this GPU have it for such heads.
PrefillKernel BestPrefillKernel(int32_t head_dim);

struct PrefillSpan {
  int32_t first_page;   // where its pages begin in PrefillOperands::page_table
  int32_t first_token;  // in the batch; each span begins where the one before it ends
  int32_t num_tokens;
  int32_t length;  // of the context, the chunk included
};

struct PrefillShape {
  PrefillKernel kernel;
  int32_t num_heads;
  KvLayout layout;
  int32_t head_pages = 0;  // from one KV head's page table to the next; zero if they have one for all

  int32_t group_size() const { return num_heads / layout.num_kv_heads; }
};

// One launch of the kernel.
struct PrefillPass {
  int32_t first_word = 0;  // of its list of work, in PrefillSchedule::words
  int32_t num_spans = 0;
  int32_t num_tiles = 0;
  int32_t end_token = 0;  // of its queries
};

// The lists of work. They are made once a step and copied to the device, and every layer reads them.
struct PrefillSchedule {
  std::vector<int32_t> words;
  PrefillPass chunks;  // causal; a chunk that is split leaves its prefix out
  PrefillPass pieces;  // of those prefixes, with no mask; see prefill_split.h
  // The SplitChunks, which end `words`.
  int32_t num_splits = 0;
  int32_t most_split_tokens = 0;
  int32_t first_token = 0;  // in the batch
};

PrefillSchedule SchedulePrefill(const PrefillShape& shape, std::span<const PrefillSpan> spans);

// An upper bound on the words of all schedules, however the spans are divided among them.
int64_t MaxPrefillScheduleWords(const PrefillShape& shape, int32_t max_spans, int32_t max_tokens);

// Log-sum-exps are in base 2.
struct PrefillScratch {
  float* chunk_lse;  // [batch token][num_heads]
  Bf16* pieces;      // [MaxPieceVectors][head_dim]: the pieces' queries, and then their outputs
  float* piece_lse;  // [MaxPieceVectors]

  static int64_t MaxPieceVectors(const PrefillShape& shape);
};

struct PrefillOperands {
  const int32_t* schedule;  // PrefillSchedule::words on the device
  const int32_t* page_table;
  const Bf16* layer_elements;  // one layer of a bf16 pool
  const Bf16* queries;         // [batch token][query_stride], normed and rotated
  int32_t query_stride;
  Bf16* output;  // [batch token][num_heads * head_dim]
  PrefillScratch scratch;
  const float* sinks = nullptr;  // see HeadTransform
};

void PrefillAttention(const PrefillShape& shape, const PrefillSchedule& schedule, const PrefillOperands& operands,
                      cudaStream_t stream);

}  // namespace sfi::cuda
