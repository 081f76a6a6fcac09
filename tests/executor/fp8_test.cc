// The FP8 arithmetic that both executors share, against the definition of e4m3.

#include "kernels/common/fp8.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/kv_pool.h"

namespace sfi {
namespace {

constexpr int32_t kNanCode = 0x7F;
constexpr int32_t kSignBit = 0x80;

// Four bits of exponent with a bias of 7, and three of significand. The NaN code gives 480.
float Magnitude(int32_t code) {
  const int32_t exponent = code / 8;
  return std::ldexp(static_cast<float>(code % 8 + (exponent == 0 ? 0 : 8)), Max(exponent, 1) - 7 - 3);
}

TEST(Fp8, EveryCodeDecodesToItsValueAndBack) {
  for (int32_t code = 0; code < kNanCode; ++code) {
    EXPECT_EQ(DecodeFp8(code), Magnitude(code));
    EXPECT_EQ(DecodeFp8(code + kSignBit), -Magnitude(code));
    EXPECT_EQ(EncodeFp8(Magnitude(code)), code);
    EXPECT_EQ(EncodeFp8(-Magnitude(code)), code + kSignBit);
  }
}

TEST(Fp8, EveryMidpointGoesToTheEvenCodeAndItsNeighboursToTheNearest) {
  for (int32_t code = 0; code < kNanCode; ++code) {
    const float midpoint = (Magnitude(code) + Magnitude(code + 1)) / 2;
    EXPECT_EQ(EncodeFp8(std::nextafter(midpoint, 0.0F)), code);
    EXPECT_EQ(EncodeFp8(midpoint), code + code % 2);
    EXPECT_EQ(EncodeFp8(std::nextafter(midpoint, INFINITY)), code + 1);
  }
}

TEST(Fp8, WhatIsOutOfRangeBecomesNaN) {
  for (const float value : {465.0F, -1e30F, INFINITY, -INFINITY, NAN}) {
    EXPECT_TRUE(std::isnan(DecodeFp8(EncodeFp8(value)))) << value;
  }
}

TEST(Fp8, TheExponentIsTheLeastThatFitsAndKeepsValuesExactInBf16) {
  for (int32_t exponent = -40; exponent < 100; ++exponent) {
    const float limit = std::ldexp(448.0F, exponent);
    EXPECT_EQ(Fp8Exponent(limit), exponent);
    EXPECT_EQ(Fp8Exponent(std::nextafter(limit, INFINITY)), exponent + 1);
    for (int32_t code = 0; code < kNanCode; ++code) {
      const float value = DecodeFp8(code) * PowerOfTwo(exponent);
      ASSERT_EQ(Bf16ToFloat(FloatToBf16(value)), std::ldexp(Magnitude(code), exponent));
    }
  }
  EXPECT_EQ(Fp8Exponent(0), -40);
  EXPECT_EQ(Fp8Exponent(INFINITY), 100);
}

TEST(Fp8, ThePoolScalesKeyAndValueApartAndTagsTheKeyBeforeRounding) {
  KvPool pool = KvPool::Create({1, 1, 1, 64}, KvType::kFp8).value();
  const std::vector<float> key(64, -17);  // halfway between -16 and -18
  const std::vector<float> value(64, 0.875F);
  pool.Write(0, 5, key.data(), value.data());
  const TokenScales scales = pool.Masked(0, 0).scales[5];
  EXPECT_EQ(scales.key_exponent, -4);
  EXPECT_EQ(scales.value_exponent, -9);
  EXPECT_EQ(pool.tag(0, 5).key_norm, 17 * 8);
}

}  // namespace
}  // namespace sfi
