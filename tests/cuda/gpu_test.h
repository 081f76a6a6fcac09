#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <span>
#include <vector>

#include "tests/cuda/transfers.h"
#include "worker/cuda/cuda_executor.h"

namespace sfi::cuda {

class GpuTest : public testing::Test {
 protected:
  void SetUp() override {
    if (const absl::StatusOr<int> count = CountCudaDevices(); !count.ok()) GTEST_SKIP() << count.status().message();
  }

  std::vector<Bf16> RandomBf16(size_t count, float deviation) {
    std::normal_distribution<float> normal(0, deviation);
    std::vector<Bf16> values(count);
    for (Bf16& value : values) value = static_cast<Bf16>(std::bit_cast<uint32_t>(normal(random_)) >> 16U);
    return values;
  }

  std::mt19937 random_{7};
};

// A few roundings to bf16, each of at most 2^-9.
inline constexpr double kBf16Tolerance = 0x1p-7;

// ||actual - expected|| / ||expected||, which is NaN if an output was never written.
template <typename T>
double RelativeError(std::span<const T> actual, const std::vector<double>& expected) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    const double value = std::is_same_v<T, Bf16> ? Widen(static_cast<Bf16>(actual[i])) : actual[i];
    error += (value - expected[i]) * (value - expected[i]);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

}  // namespace sfi::cuda
