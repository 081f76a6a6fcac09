#pragma once

#include <cstdint>

// Reductions and scans in a fixed order, whose result every thread receives.
namespace sfi::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFFU;

__device__ __forceinline__ int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }
__device__ __forceinline__ int Warp() { return static_cast<int>(threadIdx.x / kWarpSize); }
// The same, in a form that the compiler knows to be equal in all lanes. The whole warp calls it.
__device__ __forceinline__ int UniformWarp() { return __shfl_sync(kAllLanes, Warp(), 0); }

// The same value, which the compiler must now keep. It would rather work it out again at each use.
__device__ __forceinline__ uint32_t Kept(uint32_t value) { return __shfl_sync(kAllLanes, value, Lane()); }

struct Add {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};
struct Larger {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a < b ? b : a;
  }
};

// Over the lanes whose indices differ only in the bits from kLowest up to, but without, kEnd.
template <int kEnd = kWarpSize, int kLowest = 1, typename T, typename Combine>
__device__ __forceinline__ T WarpReduce(T value, Combine combine) {
#pragma unroll
  for (int bit = kLowest; bit < kEnd; bit *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

template <int kThreads, typename T, typename Combine>
__device__ __forceinline__ T BlockReduce(T value, Combine combine) {
  constexpr int kWarps = kThreads / kWarpSize;
  __shared__ T of_warp[kWarps];
  value = WarpReduce(value, combine);
  __syncthreads();
  if (Lane() == 0) of_warp[Warp()] = value;
  __syncthreads();
  return WarpReduce<kWarps>(of_warp[Lane() % kWarps], combine);
}

struct PrefixSum {
  int32_t before;  // over the threads below this one
  int32_t total;
};

template <int kThreads>
__device__ __forceinline__ PrefixSum BlockPrefixSum(int32_t value) {
  __shared__ int32_t of_warp[kThreads / kWarpSize];
  int32_t inclusive = value;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const int32_t below = __shfl_up_sync(kAllLanes, inclusive, distance);
    if (Lane() >= distance) inclusive += below;
  }
  __syncthreads();
  if (Lane() == kWarpSize - 1) of_warp[Warp()] = inclusive;
  __syncthreads();
  const int32_t warp_total = Lane() < kThreads / kWarpSize ? of_warp[Lane()] : 0;
  return {inclusive - value + __reduce_add_sync(kAllLanes, Lane() < Warp() ? warp_total : 0),
          __reduce_add_sync(kAllLanes, warp_total)};
}

// True in the last of `expected` blocks to arrive, which then sees (through L2) what the others wrote before. It leaves
// `counter` at zero for the next launch.
__device__ __forceinline__ bool IsLastBlockToArrive(int32_t* counter, int32_t expected) {
  __syncthreads();
  bool last = false;
  if (threadIdx.x == 0) {
    int32_t before;
    asm volatile("atom.add.acq_rel.gpu.global.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
    last = before == expected - 1;
    if (last) *counter = 0;
  }
  return __syncthreads_or(last) != 0;
}

// The last index in [0, count) whose key is at most `value`, for keys that ascend from key(0) <= value.
template <typename Key>
__device__ __forceinline__ int32_t LastAtMost(int32_t count, int32_t value, Key key) {
  int32_t low = 0;
  for (int32_t high = count; high - low > 1;) {
    const int32_t middle = (low + high) / 2;
    (key(middle) <= value ? low : high) = middle;
  }
  return low;
}

}  // namespace sfi::cuda
