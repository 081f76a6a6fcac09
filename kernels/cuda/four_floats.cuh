#pragma once

#include "kernels/cuda/instructions.cuh"

// Four neighbouring elements of the residual, as one thread has them.
namespace sfi::cuda {

__device__ inline float4 LoadFour(const Bf16* source) {
  const uint2 pairs = *reinterpret_cast<const uint2*>(source);
  return {LowFloat(pairs.x), HighFloat(pairs.x), LowFloat(pairs.y), HighFloat(pairs.y)};
}

__device__ inline void StoreProducts(float4 a, float4 b, float scale, Bf16* target) {
  *reinterpret_cast<uint2*>(target) = {PackBf16(a.x * scale * b.x, a.y * scale * b.y),
                                       PackBf16(a.z * scale * b.z, a.w * scale * b.w)};
}

__device__ inline float SquareSum(float4 v) { return (v.x * v.x + v.y * v.y) + (v.z * v.z + v.w * v.w); }

}  // namespace sfi::cuda
