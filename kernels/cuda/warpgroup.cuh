#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/tile_copy.cuh"

// Hopper's products of 64 x 64 tiles, which four warps start together and which run while they go on. Operands in
// shared memory are lines of 64 bf16 numbers, laid out by TileOffset. Compiled for another GPU, these do nothing.
namespace sfi::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
inline constexpr bool kHasWarpgroups = true;
#else
inline constexpr bool kHasWarpgroups = false;
#endif

inline constexpr int kWarpgroupThreads = 4 * kWarpSize;
inline constexpr int kTileLines = 64;
inline constexpr int kTileBytes = kTileLines * kLineBytes;

// Makes this thread's stores and asynchronous copies visible to products that start after the next barrier.
__device__ __forceinline__ void PublishToProducts() {
  if constexpr (kHasWarpgroups) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Comes between other use of a tile's registers and the products.
__device__ __forceinline__ void BeginProducts() {
  if constexpr (kHasWarpgroups) asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

// Ends a group of products, and waits for all but the latest kPending groups.
template <int kPending = 0>
__device__ __forceinline__ void WaitForProducts() {
  if constexpr (kHasWarpgroups) {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
  }
}

// In units of 16 bytes: the address, the distance between groups of eight lines, and the permutation of TileOffset.
// It begins at the lines' `step`-th 16 columns.
__device__ __forceinline__ uint64_t DescribeLines(uint32_t address, uint32_t step = 0) {
  return ((address & 0x3FFFFU) / 16 + (1U << 16) + 2 * step) | uint64_t{kTileAlignment / 16} << 32 | uint64_t{1} << 62;
}

// The same in all lanes, as the compiler must know for a descriptor that depends on it.
__device__ __forceinline__ int Warpgroup() { return __shfl_sync(kAllLanes, threadIdx.x / kWarpgroupThreads, 0); }

#define SFI_TILE_REGISTERS                                                                           \
  "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
  "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}"
#define SFI_FOUR_SUMS(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SFI_TILE_SUMS                                                                                            \
  SFI_FOUR_SUMS(0), SFI_FOUR_SUMS(4), SFI_FOUR_SUMS(8), SFI_FOUR_SUMS(12), SFI_FOUR_SUMS(16), SFI_FOUR_SUMS(20), \
      SFI_FOUR_SUMS(24), SFI_FOUR_SUMS(28)

// One thread's share of a tile. Element i is that of Row(Half(i)) and Column(i).
struct WarpgroupTile {
  static constexpr int kSums = 32;

  __device__ static int Half(int i) { return i / 2 % 2; }
  __device__ static int Row(int half) { return Warp() % 4 * 16 + half * 8 + Lane() / 4; }
  __device__ static int Column(int i) { return i / 4 * 8 + Lane() % 4 * 2 + i % 2; }

  // Starts to add the dot product of each line at `rows` with each at `columns`; unless it `keeps`, to zero.
  __device__ __forceinline__ void AddDotProducts(uint32_t rows, uint32_t columns, bool keeps) {
    if constexpr (kHasWarpgroups) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        asm volatile(
            "{.reg .pred p; setp.ne.b32 p, %34, 0; "
            "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " SFI_TILE_REGISTERS ", %32, %33, p, 1, 1, 0, 0;}"
            : SFI_TILE_SUMS
            : "l"(DescribeLines(rows) + 2 * step), "l"(DescribeLines(columns) + 2 * step), "r"(int{keeps || step > 0}));
      }
    }
  }

  // Starts to add to each row the 64 `lines`, weighted by that row of another tile. Pair i is its elements 2i and 2i
  // + 1.
  __device__ __forceinline__ void AddWeightedLines(const uint32_t (&pairs)[kSums / 2], uint32_t lines) {
    if constexpr (kHasWarpgroups) {
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 " SFI_TILE_REGISTERS
                     ", {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
                     : SFI_TILE_SUMS
                     : "r"(pairs[4 * step]), "r"(pairs[4 * step + 1]), "r"(pairs[4 * step + 2]),
                       "r"(pairs[4 * step + 3]), "l"(DescribeLines(lines) + step * kLineBytes));
      }
    }
  }

  // Keeps the compiler from moving other use of the sums across BeginProducts or WaitForProducts.
  __device__ __forceinline__ void Pin() { asm volatile("" : SFI_TILE_SUMS::"memory"); }

  float sums[kSums];
};

#undef SFI_TILE_SUMS
#undef SFI_FOUR_SUMS
#undef SFI_TILE_REGISTERS

}  // namespace sfi::cuda
