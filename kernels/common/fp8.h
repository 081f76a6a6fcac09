#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

// The FP8 KV cache. Each key and value of each head is stored as e4m3 numbers times one power of two, chosen from its
// own largest element. That needs no calibration, and what it stands for is exact in bf16.
namespace sfi {

using Fp8 = uint8_t;  // the e4m3 bit pattern

// Kept for each token of each KV head, indexed like the tags.
struct TokenScales {
  int8_t key_exponent;
  int8_t value_exponent;
};

SFI_HOST_DEVICE inline float PowerOfTwo(int32_t exponent) {
  return std::bit_cast<float>(static_cast<uint32_t>(exponent + 127) << 23U);
}

// The least exponent, within bounds that keep all arithmetic normal, at which `largest` is at most e4m3's 448.
SFI_HOST_DEVICE inline int32_t Fp8Exponent(float largest) {
  constexpr uint32_t kToNextBinade = 0x1FFFFF;  // carries if the significand is above 1.75
  const auto binade = static_cast<int32_t>(((std::bit_cast<uint32_t>(largest) & 0x7FFFFFFFU) + kToNextBinade) >> 23U);
  return Min(Max(binade - 127 - 8, -40), 100);
}

// Rounds to nearest, ties to even. What is not within +-464 becomes NaN.
SFI_HOST_DEVICE inline Fp8 EncodeFp8(float value) {
  const uint32_t sign = std::bit_cast<uint32_t>(value) >> 24U & 0x80U;
  const float magnitude = fabsf(value);
  if (magnitude < 0x1p-6F) return static_cast<Fp8>(sign | static_cast<uint32_t>(rintf(magnitude * 0x1p9F)));
  const auto bits = std::bit_cast<uint32_t>(magnitude);
  return static_cast<Fp8>(sign | Min(((bits + 0x7FFFFU + (bits >> 20U & 1U)) >> 20U) - (120U << 3U), 0x7FU));
}

SFI_HOST_DEVICE inline float DecodeFp8(Fp8 code) {
  const uint32_t bits = code & 0x7FU;
  if (bits == 0x7FU) return NAN;
  const float magnitude =
      bits < 8 ? static_cast<float>(bits) * 0x1p-9F : std::bit_cast<float>((bits + (120U << 3U)) << 20U);
  return (code & 0x80U) != 0 ? -magnitude : magnitude;
}

}  // namespace sfi
