#pragma once

#include <algorithm>

#include "kernels/common/fp8.h"
#include "kernels/cuda/weight_matrix.h"
#include "tests/cuda/gpu_test.h"
#include "worker/cuda/resources.h"
#include "worker/model/int4_tensor.h"

namespace sfi::cuda {

// How a test's matrix is held. It has a scale for each block of 2^row_shift rows and 2^column_shift columns.
struct Format {
  int32_t bits = 16;
  int16_t row_shift = 0;
  int16_t column_shift = 0;
};

constexpr Format Fp8Squares(int16_t shift) { return {8, shift, shift}; }
inline constexpr Format kFp8Rows{8, 0, 30};
constexpr Format Int4Groups(int16_t shift) { return {4, 0, shift}; }

inline std::string NameOf(Format format) {
  if (format.bits == 16) return "bf16";
  return (format.bits == 8 ? "fp8by" : "int4by") + std::to_string(1 << format.column_shift);
}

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
  Matrix RandomMatrix(int32_t outputs, int32_t inputs, Format format) {
    if (format.bits == 4) return RandomInt4Matrix(outputs, inputs, format.column_shift);
    const size_t size = static_cast<size_t>(outputs) * inputs;
    if (format.bits == 16) {
      const std::vector<Bf16> values = RandomBf16(size, 0.05F);
      return {{memory_.Copy<Bf16>(values), outputs, inputs}, Widened(values)};
    }
    ScaleGrid grid{.across = CeilDiv(inputs, 1 << format.column_shift),
                   .row_shift = format.row_shift,
                   .column_shift = format.column_shift};
    std::vector<float> scales(static_cast<size_t>(CeilDiv(outputs, 1 << format.row_shift)) * grid.across);
    for (float& scale : scales) scale = static_cast<float>(1 + random_() % 15) * 0x1p-14F;
    grid.values = scales.data();
    std::vector<Fp8> codes(size + kFp8Overrun, 0x7E);
    std::vector<double> values(size);
    for (size_t i = 0; i < size; ++i) {
      codes[i] = static_cast<Fp8>(random_() % 127 + random_() % 2 * 128);
      values[i] = DecodeFp8(codes[i]) * grid.OfRow(static_cast<int64_t>(i / inputs))[i % inputs >> format.column_shift];
    }
    grid.values = memory_.Copy<float>(scales);
    return {{memory_.Copy<Fp8>(codes), outputs, inputs, grid}, values};
  }

  Matrix RandomInt4Matrix(int32_t outputs, int32_t inputs, int32_t shift) {
    const int64_t row_words = Int4RowWords(inputs);
    const int64_t across = Int4RowGroups(inputs, 1 << shift);
    std::vector<uint32_t> words(outputs * row_words);
    std::vector<Int4Group> groups(outputs * across);
    std::vector<double> values;
    for (int64_t row = 0; row < outputs; ++row) {
      for (int64_t first = 0; first < inputs; first += 1 << shift) {
        const float scale = static_cast<float>(1 + random_() % 15) * 0x1p-10F;
        const uint32_t zero_point = random_() % 16;
        groups[row * across + (first >> shift)] = PackInt4Group(scale, zero_point);
        for (int64_t column = first; column < std::min<int64_t>(first + (1 << shift), inputs); ++column) {
          const uint32_t code = random_() % 16;
          words[row * row_words + column / kInt4WordColumns] |= code << Int4Shift(column);
          values.push_back((static_cast<double>(code) - zero_point) * scale);
        }
      }
    }
    const GroupGrid grid{memory_.Copy<Int4Group>(groups), static_cast<int32_t>(across), static_cast<int16_t>(shift)};
    return {{.data = memory_.Copy<uint32_t>(words), .outputs = outputs, .inputs = inputs, .groups = grid}, values};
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

  static double ExactSilu(double x) { return x / (1 + std::exp(-x)); }

  // Of sums[token][gate, up][width].
  static std::vector<double> Gated(const std::vector<double>& sums, size_t width,
                                   double (*activate)(double) = ExactSilu) {
    std::vector<double> gated;
    for (size_t i = 0; i < sums.size(); ++i) {
      if (i % (2 * width) < width) gated.push_back(activate(sums[i]) * sums[i + width]);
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
