#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/common/int4.h"
#include "kernels/cuda/runtime.h"

namespace sfi::cuda {

// Kernels load a quantised matrix in vectors of this many columns, and a vector has one scale.
inline constexpr int32_t kScaledVectorColumns = 16;
inline constexpr int32_t kFp8Overrun = 128;

// The factors of an FP8 matrix: one for each block of 2^row_shift rows and 2^column_shift columns.
struct ScaleGrid {
  const float* values = nullptr;  // [block row][across]
  int32_t across = 0;
  int16_t row_shift = 0;
  int16_t column_shift = 0;

  SFI_HOST_DEVICE const float* OfRow(int64_t row) const { return values + (row >> row_shift) * across; }
};

// Those of a 4-bit matrix: one for each row and 2^column_shift columns.
struct GroupGrid {
  const Int4Group* values = nullptr;  // [row][across]
  int32_t across = 0;
  int16_t column_shift = 0;
  bool is_mxfp4 = false;  // which only grouped products can read

  SFI_HOST_DEVICE const Int4Group* OfRow(int64_t row) const { return values + row * across; }
};

struct WeightMatrix {
  // [outputs][inputs]: in e4m3 if it has scales, as in kernels/common/int4.h if it has groups, and otherwise in bf16.
  // Kernels may read up to kFp8Overrun bytes past an e4m3 matrix.
  const void* data;
  int32_t outputs;
  int32_t inputs;  // a multiple of 8, or if quantised of kScaledVectorColumns
  ScaleGrid scales{};
  GroupGrid groups{};
  // If not null, column i multiplies element input_order[i] of a token. The caller applies that: see ReorderInput.
  const int32_t* input_order = nullptr;

  SFI_HOST_DEVICE bool is_fp8() const { return scales.values != nullptr; }
  SFI_HOST_DEVICE bool is_int4() const { return groups.values != nullptr; }
  bool is_quantized() const { return is_fp8() || is_int4(); }
  int64_t size() const { return int64_t{outputs} * inputs; }
};

}  // namespace sfi::cuda
