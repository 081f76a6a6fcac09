#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"

// Finds the k-th largest of many floats in three passes, each a histogram of the next 11 bits.
namespace sfi::cuda {

inline constexpr int kRadixPasses = 3;
inline constexpr int kRadixBins = 2048;

// Unsigned keys that order as the floats do.
__device__ __forceinline__ uint32_t OrderedKey(float value) {
  const uint32_t bits = value == 0.0F ? 0 : __float_as_uint(value);
  return bits & 0x80000000U ? ~bits : bits | 0x80000000U;
}
__device__ __forceinline__ float FromOrderedKey(uint32_t key) {
  return __uint_as_float(key & 0x80000000U ? key & 0x7FFFFFFFU : ~key);
}

__device__ __forceinline__ int RadixShift(int pass) { return pass == 0 ? 21 : pass == 1 ? 10 : 0; }

// After the last pass: take all keys above `key`, and `wanted` of those equal to it.
struct RadixState {
  uint32_t key;    // the bits that earlier passes fixed
  int32_t wanted;  // the rank of the key sought, from 1, among those that share these bits
};

__device__ __forceinline__ void CountKey(int32_t* histogram, uint32_t key, uint32_t fixed_bits, int pass) {
  if (pass > 0 && (key ^ fixed_bits) >> RadixShift(pass - 1) != 0) return;
  atomicAdd(&histogram[((pass == 0 ? key : key ^ fixed_bits) >> RadixShift(pass))], 1);
}

// Fixes the next digit. The whole block calls it, and `count(bin)` is called once for each bin.
template <int kThreads, typename Count>
__device__ RadixState NarrowRadix(RadixState state, int pass, Count count) {
  constexpr int kBinsPerThread = kRadixBins / kThreads;
  __shared__ RadixState narrowed;
  const int highest = kRadixBins - 1 - static_cast<int>(threadIdx.x) * kBinsPerThread;
  int32_t counts[kBinsPerThread];
  int32_t sum = 0;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) sum += counts[i] = count(highest - i);
  int32_t above = BlockPrefixSum<kThreads>(sum).before;
#pragma unroll
  for (int i = 0; i < kBinsPerThread; ++i) {
    if (above < state.wanted && state.wanted <= above + counts[i]) {
      narrowed = {state.key | static_cast<uint32_t>(highest - i) << RadixShift(pass), state.wanted - above};
    }
    above += counts[i];
  }
  __syncthreads();
  return narrowed;
}

}  // namespace sfi::cuda
