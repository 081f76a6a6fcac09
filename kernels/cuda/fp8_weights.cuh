#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/weight_matrix.h"

// How FP8 weights become the bf16 operands of a product.
namespace sfi::cuda {

// A scale as WidenWeights takes it: rounded to bf16, twice. One of 256 or more becomes infinite.
__device__ __forceinline__ uint32_t WideningFactor(float scale) { return PackBf16(scale * 0x1p120F, scale * 0x1p120F); }

// Two sign-extended e4m3 numbers in bf16's fields, where they read 2^120 times too small. That takes fewer and quicker
// instructions than a conversion. NaN would read as 480, so the loader marks it in the scales.
__device__ __forceinline__ uint32_t PlaceFp8Pair(uint32_t extended) { return extended << 4 & 0x87F087F0U; }

// The same times their scale.
__device__ __forceinline__ uint32_t WidenFp8Pair(uint32_t extended, uint32_t factor) {
  return MultiplyPairs(PlaceFp8Pair(extended), factor);
}

// Eight bytes. Where they share a scale with the rest of a dot product, its sum can be scaled in their place: tensor
// cores keep subnormal floats, so a term is still resolved to 2^-29 of a code's unit.
__device__ __forceinline__ uint4 PlaceWeights(uint2 codes) {
  return {PlaceFp8Pair(ExtendBytes<0>(codes.x)), PlaceFp8Pair(ExtendBytes<2>(codes.x)),
          PlaceFp8Pair(ExtendBytes<0>(codes.y)), PlaceFp8Pair(ExtendBytes<2>(codes.y))};
}

__device__ __forceinline__ uint4 WidenWeights(uint2 codes, uint32_t factor) {
  const uint4 placed = PlaceWeights(codes);
  return {MultiplyPairs(placed.x, factor), MultiplyPairs(placed.y, factor), MultiplyPairs(placed.z, factor),
          MultiplyPairs(placed.w, factor)};
}

// The widening factors for a block's run of outputs, in shared memory: from the GPU's memory each would wait behind the
// weights. The matrix is `parts` of equal height, and the block has the same rows of each.
class FactorTable {
 public:
  static int32_t RowsPerPart(const ScaleGrid& scales, int32_t outputs) {
    return ((outputs - 1) >> scales.row_shift) + 2;
  }
  static int32_t Bytes(const ScaleGrid& scales, int32_t outputs, int32_t parts) {
    return parts * RowsPerPart(scales, outputs) * scales.across * static_cast<int32_t>(sizeof(uint32_t));
  }

  __device__ FactorTable(const WeightMatrix& weights, int32_t parts, int32_t first_output, int32_t rows_per_part,
                         uint32_t* factors)
      : weights_(weights), parts_(parts), first_(first_output), rows_per_part_(rows_per_part), factors_(factors) {}

  // By the block's first kWarps warps, which must then meet at a barrier. `matrix` counts those that follow the
  // table's.
  template <int kWarps>
  __device__ void Fill(int32_t matrix) const {
    const ScaleGrid& scales = weights_.scales;
#pragma unroll 2
    for (int32_t i = threadIdx.x; i < parts_ * rows_per_part_ * scales.across; i += kWarps * kWarpSize) {
      const int32_t row = i / scales.across;
      const int32_t weight_row = WeightRow(row / rows_per_part_, first_) + (row % rows_per_part_ << scales.row_shift);
      factors_[i] = WideningFactor(
          scales.OfRow(int64_t{matrix} * weights_.outputs + Min(weight_row, weights_.outputs - 1))[i % scales.across]);
    }
  }

  // By block of columns.
  __device__ const uint32_t* Of(int32_t part, int32_t output) const {
    const int shift = weights_.scales.row_shift;
    const int32_t row = (WeightRow(part, output) >> shift) - (WeightRow(part, first_) >> shift);
    return factors_ + (part * rows_per_part_ + row) * weights_.scales.across;
  }

 private:
  __device__ int32_t WeightRow(int32_t part, int32_t output) const {
    return part * (weights_.outputs / parts_) + output;
  }

  const WeightMatrix& weights_;
  int32_t parts_;
  int32_t first_;
  int32_t rows_per_part_;
  uint32_t* factors_;
};

}  // namespace sfi::cuda
