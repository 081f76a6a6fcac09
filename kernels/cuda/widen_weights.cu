#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/int4_weights.cuh"
#include "kernels/cuda/widen_weights.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 128;

// A block for each row.
__global__ void __launch_bounds__(kThreads) WidenFp8Kernel(WeightMatrix weights, Bf16* target) {
  const int32_t eights = weights.inputs / 8;
  const int64_t first = int64_t{blockIdx.x} * eights;
  const float* scales = weights.scales.OfRow(blockIdx.x);
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < eights; i += kThreads) {
    reinterpret_cast<uint4*>(target)[first + i] =
        WidenWeights(__ldcs(static_cast<const uint2*>(weights.data) + first + i),
                     WideningFactor(scales[i * 8 >> weights.scales.column_shift]));
  }
}

__global__ void __launch_bounds__(kThreads) WidenInt4Kernel(WeightMatrix weights, Bf16* target) {
  const int32_t eights = weights.inputs / 8;
  const uint32_t* words = static_cast<const uint32_t*>(weights.data) + blockIdx.x * Int4RowWords(weights.inputs);
  const Int4Group* groups = weights.groups.OfRow(blockIdx.x);
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < eights; i += kThreads) {
    reinterpret_cast<uint4*>(target)[int64_t{blockIdx.x} * eights + i] =
        WidenInt4(__ldcs(words + i), groups[i * 8 >> weights.groups.column_shift]);
  }
}

}  // namespace

WeightMatrix WidenMatrix(const WeightMatrix& weights, Bf16* target, cudaStream_t stream) {
  Launch(weights.is_int4() ? WidenInt4Kernel : WidenFp8Kernel, {dim3(weights.outputs), kThreads}, stream, weights,
         target);
  return {target, weights.outputs, weights.inputs};
}

}  // namespace sfi::cuda
