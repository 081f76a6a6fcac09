#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "kernels/cpu/bf16.h"
#include "worker/model/weight_tensor.h"

// Single values of a checkpoint's arrays, which need not be aligned.
namespace sfi {

// Of a type that a file holds.
constexpr int64_t StoredBits(StoredType type) {
  return type == StoredType::kFp32 ? 32 : type == StoredType::kFp8 ? 8 : type == StoredType::kInt4 ? 4 : 16;
}

inline float Fp16ToFloat(uint16_t half) {
  const uint32_t magnitude = (half & 0x7FFFU) << 13U;
  const bool finite = (half & 0x7C00U) != 0x7C00U;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const float value =
      finite ? std::bit_cast<float>(magnitude) * 0x1p112F : std::bit_cast<float>(magnitude | 0x7F800000U);
  return (half & 0x8000U) != 0 ? -value : value;
}

template <typename T>
T LoadUnaligned(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

inline float LoadFloat(const std::byte* data, StoredType type, int64_t index) {
  if (type == StoredType::kFp32) return LoadUnaligned<float>(data, index);
  const auto half = LoadUnaligned<uint16_t>(data, index);
  return type == StoredType::kFp16 ? Fp16ToFloat(half) : Bf16ToFloat(half);
}

}  // namespace sfi
