#pragma once

#include <cstdint>

#include "kernels/common/fp8.h"
#include "kernels/common/host_device.h"
#include "kernels/common/sampling.h"

namespace sfi {

// Uniform, with mean 0 and the standard deviation of 0.02 that these architectures are initialised with.
SFI_HOST_DEVICE inline float RandomWeight(uint64_t key, int64_t index) {
  const auto bits = static_cast<int32_t>(RandomBits(key, static_cast<uint64_t>(index)) >> 32U);
  return static_cast<float>(bits) * (0.034641F * 0x1p-31F);
}

inline constexpr float kRandomFp8Scale = 0x1p-13F;  // brings RandomWeight's range within e4m3's

SFI_HOST_DEVICE inline Fp8 RandomFp8Weight(uint64_t key, int64_t index) {
  return EncodeFp8(RandomWeight(key, index) / kRandomFp8Scale);
}

// Eight random 4-bit codes.
inline uint32_t RandomInt4Word(uint64_t key, int64_t word) {
  return static_cast<uint32_t>(RandomBits(key, static_cast<uint64_t>(word)) >> 32U);
}

// These two give such codes about the mean and deviation of RandomWeight. Both differ between groups, so that a wrong
// group shows, and every weight is exact in bf16.
inline uint32_t RandomInt4ZeroPoint(uint64_t key, int64_t group) { return 7 + RandomInt4Word(~key, group) % 2; }
inline float RandomInt4Scale(uint64_t key, int64_t group) {
  return static_cast<float>(5 + (RandomInt4Word(~key, group) >> 1U) % 8) * 0x1p-11F;
}

}  // namespace sfi
