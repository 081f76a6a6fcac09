#pragma once

#include <cstdint>

#include "kernels/cuda/device_views.h"

// Brings the host's plan onto the device, and decides there which rows are slow.
namespace sfi::cuda {

// Counts the slot's first `prefill_length` tokens for the penalties. Its state and tokens are in place already.
void CountSlotTokens(const Slots& slots, int32_t slot, int32_t prefill_length, cudaStream_t stream);

struct TableEntry {
  int32_t* address;  // in one of the page tables
  int32_t page;
};

struct PlannedRow {
  int32_t slot;
  int32_t prefill_length;  // 0 for a decode row
  int32_t last_token;
  DecodeRole role;
  int32_t drafts_before;
  int32_t verify_index;
  int32_t mask = -1;
};

// The arrays may be in pinned host memory: each element is read once.
struct StepInput {
  const TableEntry* entries;
  const PlannedRow* rows;
  int32_t num_entries;
  int32_t num_rows;
  int32_t num_decode_rows;
  int32_t segments_per_row;
  const uint8_t* is_boundary;  // [vocab_size], on the device
  int32_t num_verifies;
};

// Fills the page tables, advances each row's length and trigger state, and writes all of `step` but the echo pages and
// the prefill chunks' tokens.
void BeginStep(const StepInput& input, const Slots& slots, const Step& step, cudaStream_t stream);

// Inside a graph: makes `condition` true if any row selects, or the step is long.
void SetIfHeavy(cudaGraphConditionalHandle condition, const Step& step, cudaStream_t stream);

}  // namespace sfi::cuda
