#pragma once

#include <cstdint>

#include "kernels/common/window.h"

// The kernels of kernels/common/window.h. Calls of either may run on different threads.
namespace sfi {

struct WindowRow {
  int32_t first_token = 0;  // in the batch
  int32_t num_tokens = 0;
  int32_t first_position = 0;
  float* rings = nullptr;  // of this layer and request
};

// For one token of the row. `qkv` is the batch's, normed and rotated, and `output` is [batch token][head][head_dim].
// Returns the log-sum-exp of the logits.
float AttendInWindow(const WindowShape& shape, const WindowRow& row, int32_t token, int32_t head, const float* qkv,
                     float* output);

// Once all the row's tokens have attended.
void FillRings(const WindowShape& shape, const WindowRow& row, const float* qkv);

}  // namespace sfi
