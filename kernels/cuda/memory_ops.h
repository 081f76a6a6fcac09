#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/common/fp8.h"
#include "kernels/cuda/runtime.h"

// Whole-array work at start-up.
namespace sfi::cuda {

// A rectangle of a matrix whose element i is center + RandomWeight(key, i).
struct RandomRectangle {
  uint64_t key;
  int64_t size;
  float center = 0;
  bool fp8 = false;   // RandomFp8Weight instead
  int64_t first = 0;  // element of the matrix
  int64_t columns = 1;
  int64_t matrix_columns = 1;
};

void FillRandom(Bf16* target, const RandomRectangle& source, cudaStream_t stream);
void FillRandom(Fp8* target, const RandomRectangle& source, cudaStream_t stream);

// Reads every byte once, and nothing else: its time gives the memory bandwidth. `sink` is one word of device memory.
void ReadEverything(const void* data, size_t bytes, uint32_t* sink, cudaStream_t stream);

}  // namespace sfi::cuda
