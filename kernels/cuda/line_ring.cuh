#pragma once

#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/tile_copy.cuh"

// A ring in shared memory whose stages each hold one line of a block's weight rows, the panels of the input that it
// meets, and its scales. The warps that fill it are bound by the latency of their instructions, so they have few.
namespace sfi::cuda {

// Of quantised weights, which TMA has swizzled.
inline constexpr int32_t kCodeLineColumns = 128;
template <typename Element>
inline constexpr int32_t kCodeLineBytes = kCodeLineColumns* kElementBits<Element> / 8;

// Where a row's first vector lies among the lines. Byte b of the line is then at that ^ b.
template <typename Element>
__device__ __forceinline__ uint32_t CodeLineOffset(uint32_t row) {
  return row * kCodeLineBytes<Element> + (kIsInt4<Element> ? row / 2 % 4 : row % 8) * 16;
}

struct LineRing {
  static constexpr int kMaxStages = 8;
  struct Barriers {
    CopyBarrier filled[kMaxStages];
    CopyBarrier emptied[kMaxStages];  // by each warp that multiplies
  };

  int32_t lines;           // of a weight row
  int32_t panel_bytes;     // of the input
  int32_t scales_offset;   // within a stage
  int32_t weights_offset;  // likewise
  int32_t stage_bytes;
  int32_t num_stages;
};

// The scales or groups of a stage are [slot][row] words, where a slot is a run of columns that has one.
template <typename Element>
struct LineScales {
  SFI_HOST_DEVICE static int32_t ColumnShift(const WeightMatrix& weights) {
    return kIsInt4<Element> ? weights.groups.column_shift : weights.scales.column_shift;
  }
  SFI_HOST_DEVICE static int32_t Slots(const WeightMatrix& weights) {
    return Max(kCodeLineColumns >> ColumnShift(weights), 1);
  }
  // The index of a row's first, by all lanes.
  __device__ static uint32_t OfRow(const WeightMatrix& weights, uint32_t row) {
    return Kept(kIsInt4<Element> ? row * weights.groups.across
                                 : (row >> weights.scales.row_shift) * weights.scales.across);
  }

  // Starts to copy the slots of a thread's rows, which lie kThreads apart in a table of kRows. `target` is the place of
  // the first.
  template <int kRows, int kThreads>
  __device__ static void Copy(const WeightMatrix& weights, const uint32_t (&of_rows)[kRows / kThreads], int32_t line,
                              uint32_t target) {
    const auto* values =
        kIsInt4<Element> ? weights.groups.values : reinterpret_cast<const uint32_t*>(weights.scales.values);
    const int32_t first = line * kCodeLineColumns >> ColumnShift(weights);
    const int32_t last = (weights.inputs - 1) >> ColumnShift(weights);
    int32_t slot = 0;
#pragma unroll 1
    do {
      const uint32_t* column = values + Min(first + slot, last);
#pragma unroll
      for (int i = 0; i < kRows / kThreads; ++i) {
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target + (slot * kRows + i * kThreads) * 4),
                     "l"(column + of_rows[i])
                     : "memory");
      }
    } while (++slot < Slots(weights));
  }
};

}  // namespace sfi::cuda
