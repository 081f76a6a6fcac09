#pragma once

#include <cuda.h>

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/int4_weights.cuh"

// TMA, which loads a tile of a matrix into shared memory with one instruction, and the mbarriers that it signals.
// Compiled for a GPU older than Hopper, these functions do nothing.
namespace sfi::cuda {

inline constexpr bool kHasTma = kCompiledArchitecture >= 90;

// Where a tile begins: see TileShape.
struct TileCorner {
  int32_t row;
  int32_t part;
  int32_t panel;
};

// Orders this thread's writes to shared memory before TMA's later accesses.
__device__ __forceinline__ void FenceBeforeTma() {
  if constexpr (kHasTma) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// True in one lane of a whole warp. TMA's operands are the warp's, so the compiler must know that only one issues it.
__device__ __forceinline__ bool IsElectedLane() {
  uint32_t elected = 0;
  if constexpr (kHasTma)
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected != 0;
}

// Lives in shared memory. A phase ends when all its arrivals, and all the bytes that they announced, have come.
class CopyBarrier {
 public:
  __device__ void Init(int arrivals) {
    if constexpr (kHasTma) {
      asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(SharedAddress(this)), "r"(arrivals) : "memory");
      FenceBeforeTma();
    }
  }
  __device__ void Arrive() {
    if constexpr (kHasTma) {
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(SharedAddress(this)) : "memory");
    }
  }
  // Arrives once this thread's CopyAsync calls so far have landed.
  __device__ void ArriveAfterCopies() {
    if constexpr (kHasTma) {
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(SharedAddress(this)) : "memory");
    }
  }
  // For the end of the latest phase of this parity.
  __device__ void Wait(uint32_t parity) {
    if constexpr (kHasTma) {
      for (uint32_t ended = 0; ended == 0;) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
                     : "=r"(ended)
                     : "r"(SharedAddress(this)), "r"(parity)
                     : "memory");
      }
    }
  }
  __device__ void ArriveExpecting(int32_t bytes) {
    if constexpr (kHasTma) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(SharedAddress(this)), "r"(bytes)
                   : "memory");
    }
  }
  // Starts to copy some of the expected bytes. The addresses and the size are multiples of 16.
  __device__ void CopyRun(const void* source, char* target, int32_t bytes, uint64_t policy) {
    if constexpr (kHasTma) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], "
          "%4;" ::"r"(SharedAddress(target)),
          "l"(source), "r"(bytes), "r"(SharedAddress(this)), "l"(policy)
          : "memory");
    }
  }
  // Arrives, and starts to copy the tile of `bytes` bytes that begins at `corner`.
  __device__ void ArriveWithTile(const CUtensorMap& tiles, TileCorner corner, char* target, int32_t bytes,
                                 uint64_t policy) {
    ArriveExpecting(bytes);
    if constexpr (kHasTma) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
          "[%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(SharedAddress(target)),
          "l"(&tiles), "r"(SharedAddress(this)), "r"(0), "r"(corner.row), "r"(corner.part), "r"(corner.panel),
          "l"(policy)
          : "memory");
    }
  }

 private:
  uint64_t state_;
};

// A place in a ring of stages.
struct RingPlace {
  int32_t stage = 0;
  uint32_t parity = 0;  // of the turns around the ring

  __device__ void Advance(int32_t num_stages) {
    if (++stage < num_stages) return;
    stage = 0;
    parity ^= 1U;
  }
};

__device__ __forceinline__ void PrefetchTileMap(const CUtensorMap& tiles) {
  if constexpr (kHasTma) asm volatile("prefetch.tensormap [%0];" ::"l"(&tiles) : "memory");
}

__device__ __forceinline__ void PrefetchTileToL2(const CUtensorMap& tiles, TileCorner corner, uint64_t policy) {
  if constexpr (kHasTma) {
    asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(&tiles),
                 "r"(0), "r"(corner.row), "r"(corner.part), "r"(corner.panel), "l"(policy)
                 : "memory");
  }
}

// Both are multiples of 16.
__device__ __forceinline__ void PrefetchRunToL2(const void* data, uint32_t bytes) {
  if constexpr (kHasTma) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(bytes) : "memory");
}

// A panel is the run of a matrix's columns that fills one 128-byte line, which is the width of TMA's swizzle.
inline constexpr int32_t kLineBytes = 128;
template <typename Element>
inline constexpr int32_t kPanelColumns = 8 * kLineBytes / kElementBits<Element>;
inline constexpr int32_t kMaxTilePanels = 256;
inline constexpr int32_t kTileAlignment = 8 * kLineBytes;

// A tile arrives as lines of [panel][part][row], with zeros for what lies outside the matrix.
struct TileShape {
  int32_t rows;
  int32_t parts;  // the matrix is this many, one below the other, and a tile has the same rows of each
  int32_t panels;
};

// The offset of 16-byte vector `vector` of a line in a tile. TMA swizzles the vectors to avoid bank conflicts.
__device__ __forceinline__ int TileOffset(int line, int vector) {
  return line * kLineBytes + (vector ^ (line & 7)) * 16;
}

// The same for the shared address that a byte would have without the swizzle.
__device__ __forceinline__ uint32_t Swizzle(uint32_t address) { return address ^ (address / kLineBytes & 7) * 16; }

// For data[matrices][parts][rows][columns]. A row's last line runs on into what follows it, if it is not whole. In
// lines of half kLineBytes the vectors are swizzled by line / 2 % 4, and in shorter ones not at all.
template <int32_t kBytes = kLineBytes, typename Element>
CUtensorMap MapTiles(const Element* data, int32_t rows, int32_t columns, TileShape tile, int32_t matrices = 1) {
  // Found at run time, so that the program starts on a machine without a driver.
  static const auto encode = [] {
    void* function = nullptr;
    SFI_CUDA_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    SFI_CHECK(function != nullptr);
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
  }();
  const cuuint64_t row_bytes = columns * sizeof(Element);
  const cuuint64_t sizes[] = {kBytes / sizeof(Element), cuuint64_t(rows), cuuint64_t(matrices * tile.parts),
                              CeilDiv<cuuint64_t>(row_bytes, kBytes)};
  const cuuint64_t strides[] = {row_bytes, rows * row_bytes, kBytes};
  const cuuint32_t box[] = {kBytes / sizeof(Element), cuuint32_t(tile.rows), cuuint32_t(tile.parts),
                            cuuint32_t(tile.panels)};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto type = sizeof(Element) == 1   ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                    : sizeof(Element) == 2 ? CU_TENSOR_MAP_DATA_TYPE_BFLOAT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
  const auto swizzle = kBytes == kLineBytes       ? CU_TENSOR_MAP_SWIZZLE_128B
                       : kBytes == kLineBytes / 2 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                  : CU_TENSOR_MAP_SWIZZLE_NONE;
  CUtensorMap map;
  SFI_CHECK(encode(&map, type, 4, const_cast<Element*>(data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                   swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
  return map;
}

}  // namespace sfi::cuda
