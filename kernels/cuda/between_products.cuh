#pragma once

#include "kernels/common/host_device.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/runtime.h"

// A small-batch product is only fast with one block on each multiprocessor, and its blocks take the places that the
// kernel before it leaves free. So a kernel between two products either holds one place on every multiprocessor, with
// idle blocks if need be, or does not let the next start early.
namespace sfi::cuda {

class BetweenProducts {
 public:
  explicit BetweenProducts(int32_t blocks) : blocks_(blocks), is_even_(blocks <= Gpu().multiprocessors) {}

  LaunchShape Shape(int32_t threads, size_t shared_bytes) const {
    constexpr size_t kOverHalfAPlace = 64 * 1024;
    return {dim3(Max(blocks_, Gpu().multiprocessors)), threads, Max(shared_bytes, is_even_ ? kOverHalfAPlace : 0),
            Start::kEarly};
  }

  // In place of LetNextStart. False in a block that has no work, which must still wait for the previous kernel.
  __device__ bool Begin() const {
    if (is_even_) LetNextStart();
    return blockIdx.x < blocks_;
  }

 private:
  int32_t blocks_;
  bool is_even_;
};

}  // namespace sfi::cuda
