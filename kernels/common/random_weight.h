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

}  // namespace sfi
