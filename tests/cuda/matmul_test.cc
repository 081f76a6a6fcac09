#include <algorithm>

#include "kernels/cuda/small_batch_matmul.h"
#include "tests/cuda/gpu_test.h"
#include "worker/cuda/resources.h"

namespace sfi::cuda {
namespace {

struct Sizes {
  int32_t tokens, hidden, width;
};

class SmallBatchMatmulTest : public GpuTest, public testing::WithParamInterface<Sizes> {
 protected:
  static std::vector<double> Multiply(const std::vector<Bf16>& weights, const std::vector<double>& input,
                                      size_t columns) {
    std::vector<double> output;
    for (size_t token = 0; token < input.size(); token += columns) {
      for (size_t row = 0; row < weights.size(); row += columns) {
        double& sum = output.emplace_back(0);
        for (size_t i = 0; i < columns; ++i) sum += Widen(weights[row + i]) * input[token + i];
      }
    }
    return output;
  }

  // One token longer than needed, and all NaN: what is still NaN afterwards was not written.
  template <typename T>
  T* Poisoned(int32_t width) {
    const int32_t count = (GetParam().tokens + 1) * width;
    T* array = memory_.Allocate<T>(count);
    SFI_CUDA_CHECK(cudaMemset(array, 0xFF, count * sizeof(T)));
    return array;
  }

  template <typename T>
  void ExpectOutput(const T* output, const std::vector<double>& expected) {
    const std::vector<T> actual = Download(output, expected.size() + 1);
    EXPECT_LT(RelativeError<T>(actual, expected), kBf16Tolerance);
    EXPECT_TRUE(std::isnan(RelativeError<T>({&actual.back(), 1}, {1.0}))) << "wrote past the last token";
  }

  DeviceArena memory_;
};

// The residual product first, since it makes the norm that the other three read.
TEST_P(SmallBatchMatmulTest, EveryEndingMatchesDoublePrecision) {
  const auto [tokens, hidden, width] = GetParam();
  if (!HasSmallBatchProduct(hidden)) GTEST_SKIP() << "needs a Hopper GPU and a build for 90a";
  const std::vector<Bf16> input = RandomBf16(size_t{1} * tokens * width, 1);
  const std::vector<Bf16> down = RandomBf16(size_t{1} * hidden * width, 0.05F);
  const std::vector<Bf16> up = RandomBf16(size_t{2} * width * hidden, 0.05F);
  const std::vector<Bf16> gain = RandomBf16(hidden, 1);
  const std::vector<Bf16> bias = RandomBf16(size_t{2} * width, 1);
  std::vector<double> wide_input(input.size());
  std::ranges::transform(input, wide_input.begin(), Widen);

  auto* residual = Poisoned<float>(hidden);
  Upload(residual, std::vector<float>(size_t{1} * tokens * hidden, 0.5F));
  const DeferredNorm norm{Poisoned<Bf16>(hidden), memory_.Allocate<float>(kSmallBatchTokens * kSquareSumParts), 1e-5F};
  auto* projected = Poisoned<Bf16>(2 * width);
  auto* gated = Poisoned<Bf16>(width);
  auto* logits = Poisoned<float>(2 * width - 3);
  const WeightMatrix second{memory_.Copy<Bf16>(up), 2 * width, hidden};
  const Bf16* device_bias = memory_.Copy<Bf16>(bias);
  ProjectIntoResidual({memory_.Copy<Bf16>(down), hidden, width}, memory_.Copy<Bf16>(input), tokens, residual,
                      memory_.Copy<Bf16>(gain), norm, nullptr);
  ProjectNormed(second, device_bias, norm, tokens, projected, nullptr);
  ProjectNormedAndGate(second, norm, tokens, gated, nullptr);
  ProjectNormedToLogits({second.data, 2 * width - 3, hidden}, norm, tokens, logits, nullptr);

  std::vector<double> x = Multiply(down, wide_input, width);
  for (double& value : x) value += 0.5;
  ExpectOutput(residual, x);
  for (int32_t token = 0; token < tokens; ++token) {
    const std::span row = std::span(x).subspan(size_t{1} * token * hidden, hidden);
    double squares = 0;
    for (const double value : row) squares += value * value;
    for (int32_t i = 0; i < hidden; ++i) row[i] *= Widen(gain[i]) / std::sqrt(squares / hidden + norm.epsilon);
  }
  const std::vector<double> y = Multiply(up, x, hidden);
  std::vector<double> with_bias;
  std::vector<double> with_gate;
  std::vector<double> cut_short;
  for (size_t i = 0; i < y.size(); ++i) {
    const auto column = static_cast<int32_t>(i % bias.size());
    with_bias.push_back(y[i] + Widen(bias[column]));
    if (column < width) with_gate.push_back(y[i] / (1 + std::exp(-y[i])) * y[i + width]);
    if (column < 2 * width - 3) cut_short.push_back(y[i]);
  }
  ExpectOutput(projected, with_bias);
  ExpectOutput(gated, with_gate);
  ExpectOutput(logits, cut_short);
}

INSTANTIATE_TEST_SUITE_P(Awkward, SmallBatchMatmulTest,
                         testing::Values(Sizes{1, 64, 64}, Sizes{3, 576, 1600}, Sizes{8, 1088, 64}, Sizes{9, 64, 4160},
                                         Sizes{16, 8512, 576}, Sizes{5, 576, 9728}),
                         [](const testing::TestParamInfo<Sizes>& test) {
                           return std::to_string(test.param.tokens) + "x" + std::to_string(test.param.hidden) + "x" +
                                  std::to_string(test.param.width);
                         });

}  // namespace
}  // namespace sfi::cuda
