#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/cuda/runtime.h"

namespace sfi::cuda {

// Kernels load an FP8 matrix in vectors of this many columns, and a vector has one scale.
inline constexpr int32_t kFp8VectorColumns = 16;

// The factors of an FP8 matrix: one for each block of 2^row_shift rows and 2^column_shift columns.
struct ScaleGrid {
  const float* values = nullptr;  // [block row][across]
  int32_t across = 0;
  int16_t row_shift = 0;
  int16_t column_shift = 0;

  SFI_HOST_DEVICE const float* OfRow(int64_t row) const { return values + (row >> row_shift) * across; }
};

struct WeightMatrix {
  const void* data;  // [outputs][inputs], in e4m3 if it has scales, and otherwise in bf16
  int32_t outputs;
  int32_t inputs;  // a multiple of 8, or with scales of kFp8VectorColumns
  ScaleGrid scales{};

  SFI_HOST_DEVICE bool is_fp8() const { return scales.values != nullptr; }
  int64_t size() const { return int64_t{outputs} * inputs; }
};

}  // namespace sfi::cuda
