#pragma once

#include <bit>
#include <cstdint>
#include <vector>

#include "kernels/cuda/runtime.h"

// Blocking copies, for tests whose kernels all run on the default stream.
namespace sfi::cuda {

inline constexpr Bf16 kBf16Nan = 0x7FC0;

inline float Widen(Bf16 value) { return std::bit_cast<float>(uint32_t{value} << 16U); }

template <typename T>
void Upload(T* target, const std::vector<T>& values) {
  SFI_CUDA_CHECK(cudaMemcpy(target, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
}

template <typename T>
std::vector<T> Download(const T* source, size_t count) {
  std::vector<T> values(count);
  SFI_CUDA_CHECK(cudaMemcpy(values.data(), source, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

}  // namespace sfi::cuda
