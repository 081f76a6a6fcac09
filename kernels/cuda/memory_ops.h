#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime.h"

// Whole-array work at start-up.
namespace sfi::cuda {

// target[i] = center + RandomWeight(key, i)
void FillRandom(Bf16* target, int64_t count, uint64_t key, float center, cudaStream_t stream);

// Reads every byte once, and nothing else: its time gives the memory bandwidth. `sink` is one word of device memory.
void ReadEverything(const void* data, size_t bytes, uint32_t* sink, cudaStream_t stream);

}  // namespace sfi::cuda
