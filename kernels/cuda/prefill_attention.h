#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/kv_layout.h"
#include "kernels/cuda/runtime.h"

// Causal attention of prefill chunks over their slots' pages, by FlashInfer's kernels.
namespace sfi::cuda {

enum class PrefillKernel : uint8_t { kHopper, kPortable };

// kHopper if this build and this GPU both have it.
PrefillKernel BestPrefillKernel();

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
};

// The kernel's list of work. It is made once a step and copied to the device, and every layer reads it.
struct PrefillSchedule {
  std::vector<int32_t> words;
  int32_t num_spans = 0;
  int32_t num_tiles = 0;
  int32_t end_token = 0;  // in the batch
};

PrefillSchedule SchedulePrefill(const PrefillShape& shape, std::span<const PrefillSpan> spans);

// An upper bound on the words of all schedules, however the spans are divided among them.
int64_t MaxPrefillScheduleWords(const PrefillShape& shape, int32_t max_spans, int32_t max_tokens);

struct PrefillOperands {
  const int32_t* schedule;  // PrefillSchedule::words on the device
  const int32_t* page_table;
  const Bf16* layer_elements;  // one layer of a bf16 pool
  const Bf16* queries;         // [batch token][query_stride], normed and rotated
  int32_t query_stride;
  Bf16* output;  // [batch token][num_heads * head_dim]
};

void PrefillAttention(const PrefillShape& shape, const PrefillSchedule& schedule, const PrefillOperands& operands,
                      cudaStream_t stream);

}  // namespace sfi::cuda
