#pragma once

#include <algorithm>
#include <optional>

#include "kernels/common/fp8.h"
#include "kernels/cuda/weight_matrix.h"
#include "tests/cuda/gpu_test.h"
#include "worker/cuda/resources.h"

namespace sfi::cuda {

// An FP8 matrix has a scale for each square of 2^shift; none means bf16.
using ScaleShift = std::optional<int16_t>;

inline std::string NameOf(ScaleShift shift) { return shift ? "fp8by" + std::to_string(1 << *shift) : "bf16"; }

// What the tests of products share.
class MatrixTest : public GpuTest {
 protected:
  struct Matrix {
    WeightMatrix on_device;
    std::vector<double> values;
  };

  static std::vector<double> Widened(const std::vector<Bf16>& values) {
    std::vector<double> wide(values.size());
    std::ranges::transform(values, wide.begin(), Widen);
    return wide;
  }

  // FP8 has every code but NaN, and scales far enough apart that a wrong one shows.
  Matrix RandomMatrix(int32_t outputs, int32_t inputs, ScaleShift shift) {
    const size_t size = static_cast<size_t>(outputs) * inputs;
    if (!shift) {
      const std::vector<Bf16> values = RandomBf16(size, 0.05F);
      return {{memory_.Copy<Bf16>(values), outputs, inputs}, Widened(values)};
    }
    ScaleGrid grid{.across = CeilDiv(inputs, 1 << *shift), .row_shift = *shift, .column_shift = *shift};
    std::vector<float> scales(static_cast<size_t>(CeilDiv(outputs, 1 << *shift)) * grid.across);
    for (float& scale : scales) scale = static_cast<float>(1 + random_() % 15) * 0x1p-14F;
    grid.values = scales.data();
    std::vector<Fp8> codes(size);
    std::vector<double> values(size);
    for (size_t i = 0; i < size; ++i) {
      codes[i] = static_cast<Fp8>(random_() % 127 + random_() % 2 * 128);
      values[i] = DecodeFp8(codes[i]) * grid.OfRow(static_cast<int64_t>(i / inputs))[i % inputs >> *shift];
    }
    grid.values = memory_.Copy<float>(scales);
    return {{memory_.Copy<Fp8>(codes), outputs, inputs, grid}, values};
  }

  static std::vector<double> Multiply(std::span<const double> weights, std::span<const double> input, size_t columns) {
    std::vector<double> output;
    for (size_t token = 0; token < input.size(); token += columns) {
      for (size_t row = 0; row < weights.size(); row += columns) {
        double& sum = output.emplace_back(0);
        for (size_t i = 0; i < columns; ++i) sum += weights[row + i] * input[token + i];
      }
    }
    return output;
  }

  // Of sums[token][gate, up][width].
  static std::vector<double> Gated(const std::vector<double>& sums, size_t width) {
    std::vector<double> gated;
    for (size_t i = 0; i < sums.size(); ++i) {
      if (i % (2 * width) < width) gated.push_back(sums[i] / (1 + std::exp(-sums[i])) * sums[i + width]);
    }
    return gated;
  }

  // One token longer than needed, and all NaN: what is still NaN afterwards was not written.
  template <typename T>
  T* Poisoned(int32_t tokens, int32_t width) {
    const int32_t count = (tokens + 1) * width;
    T* array = memory_.Allocate<T>(count);
    SFI_CUDA_CHECK(cudaMemset(array, 0xFF, count * sizeof(T)));
    return array;
  }

  template <typename T>
  static void ExpectOutput(const T* output, const std::vector<double>& expected) {
    const std::vector<T> actual = Download(output, expected.size() + 1);
    EXPECT_LT(RelativeError<T>(actual, expected), kBf16Tolerance);
    EXPECT_TRUE(std::isnan(RelativeError<T>({&actual.back(), 1}, {1.0}))) << "wrote past the last token";
  }

  DeviceArena memory_;
};

}  // namespace sfi::cuda
