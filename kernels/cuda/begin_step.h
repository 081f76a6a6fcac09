#pragma once

#include <cstdint>

#include "kernels/cuda/decode_work.h"
#include "kernels/cuda/device_views.h"

// Brings the host's plan onto the device, and decides there which rows are slow.
namespace sfi::cuda {

// Counts the slot's first `prefill_length` tokens for the penalties. Its state and tokens are in place already.
void CountSlotTokens(const Slots& slots, int32_t slot, int32_t prefill_length, cudaStream_t stream);

struct TableEntry {
  int32_t* address;  // in one of the page tables
  int32_t page;
};

// What becomes a StepRow.
struct PlannedRow {
  int32_t slot;
  int32_t prefill_length;  // up to and with this token; 0 for a decode row
  int32_t last_token;
  TokenPlace place;
  int32_t selected = -1;  // not negative in the first token of a verify that selects
  bool replaces = false;  // see Selection
  int32_t mask = -1;
};

// The arrays may be in pinned host memory: each element is read once.
struct StepInput {
  const TableEntry* entries;
  const PlannedRow* rows;
  int32_t num_entries;
  int32_t num_rows;
  int32_t num_decode_rows;
  int32_t num_decode_tokens;
  int32_t num_kv_heads;
  int32_t group_size;
  const uint8_t* is_boundary;   // [vocab_size], on the device
  int64_t batching_tokens = 0;  // of a lane's scratch, that several layers may fill: see kMaxBatchedHeads

  SFI_HOST_DEVICE int32_t SegmentsPerRow() const { return num_kv_heads * TilesPerGroup(group_size); }
};

// For how many of a lane's layers the step selects at once.
SFI_HOST_DEVICE constexpr int32_t BatchedLayers(const StepHeader& header, int32_t num_kv_heads,
                                                int64_t batching_tokens) {
  constexpr int32_t kManyHeads = 32;  // from which a layer's selection is better hidden under the next layer
  const int32_t heads = header.num_jobs * num_kv_heads;
  if (heads == 0 || heads >= kManyHeads) return 1;
  return Max(static_cast<int32_t>(Min<int64_t>(batching_tokens / header.scratch_tokens, kMaxBatchedHeads / heads)), 1);
}

// Fills the page tables, places the drafts, advances each row's length and trigger state, and writes all of `step` but
// the echo pages and the prefill chunks' tokens.
void BeginStep(const StepInput& input, const Slots& slots, const Step& step, cudaStream_t stream);

// Even a launch with nothing to do delays the kernels beside it, so a graph has a branch for each of these.
enum class StepWeight : uint8_t {
  kLight,    // no row selects, and the step is not long
  kBatched,  // it is only long, or each lane selects for all its layers at once
  kHeavy,
};

// Inside a graph: sets `condition` to the step's StepWeight. `num_layers` counts those with pages.
void WeighStep(cudaGraphConditionalHandle condition, const Step& step, int32_t num_layers, cudaStream_t stream);

}  // namespace sfi::cuda
