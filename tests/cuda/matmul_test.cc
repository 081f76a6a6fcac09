#include "kernels/cuda/small_batch_matmul.h"
#include "tests/cuda/matrix_test.h"

namespace sfi::cuda {
namespace {

struct Sizes {
  int32_t tokens, hidden, width;
  Format format{};
};

class SmallBatchMatmulTest : public MatrixTest, public testing::WithParamInterface<Sizes> {};

// The residual product first, since it makes the norm that the other three read.
TEST_P(SmallBatchMatmulTest, EveryEndingMatchesDoublePrecision) {
  const auto [tokens, hidden, width, format] = GetParam();
  if (!HasDeepPipelines(Gpu().code_architecture)) GTEST_SKIP() << "needs a Hopper GPU and a build for 90a";
  const std::vector<Bf16> input = RandomBf16(size_t{1} * tokens * width, 1);
  const Matrix down = RandomMatrix(hidden, width, format);
  const Matrix up = RandomMatrix(2 * width, hidden, format);
  const Matrix head = RandomMatrix(2 * width - 3, hidden, {});
  const std::vector<Bf16> gain = RandomBf16(hidden, 1);
  const std::vector<Bf16> bias = RandomBf16(size_t{2} * width, 1);

  auto* residual = Poisoned<float>(tokens, hidden);
  Upload(residual, std::vector<float>(size_t{1} * tokens * hidden, 0.5F));
  const DeferredNorm norm{Poisoned<Bf16>(tokens, hidden), memory_.Allocate<float>(kMediumBatchTokens * kSquareSumParts),
                          1e-5F};
  auto* projected = Poisoned<Bf16>(tokens, 2 * width);
  auto* gated = Poisoned<Bf16>(tokens, width);
  auto* logits = Poisoned<float>(tokens, head.on_device.outputs);
  const Bf16* device_bias = memory_.Copy<Bf16>(bias);
  ProjectIntoResidual(down.on_device, memory_.Copy<Bf16>(input), tokens, residual, memory_.Copy<Bf16>(gain), norm,
                      nullptr);
  ProjectNormed(up.on_device, device_bias, norm, tokens, projected, nullptr);
  ProjectNormedAndGate(up.on_device, norm, tokens, gated, nullptr);
  ProjectNormedToLogits(head.on_device, norm, tokens, logits, nullptr);

  std::vector<double> x = Multiply(down.values, Widened(input), width);
  for (double& value : x) value += 0.5;
  ExpectOutput(residual, x);
  for (int32_t token = 0; token < tokens; ++token) {
    const std::span row = std::span(x).subspan(size_t{1} * token * hidden, hidden);
    double squares = 0;
    for (const double value : row) squares += value * value;
    for (int32_t i = 0; i < hidden; ++i) row[i] *= Widen(gain[i]) / std::sqrt(squares / hidden + norm.epsilon);
  }
  std::vector<double> y = Multiply(up.values, x, hidden);
  ExpectOutput(gated, Gated(y, width));
  for (size_t i = 0; i < y.size(); ++i) y[i] += Widen(bias[i % bias.size()]);
  ExpectOutput(projected, y);
  ExpectOutput(logits, Multiply(head.values, x, hidden));
}

INSTANTIATE_TEST_SUITE_P(Awkward, SmallBatchMatmulTest,
                         testing::Values(Sizes{1, 64, 64}, Sizes{3, 576, 1600}, Sizes{8, 1088, 64}, Sizes{9, 64, 4160},
                                         Sizes{16, 8512, 576}, Sizes{5, 576, 9728}, Sizes{1, 128, 128, Fp8Squares(7)},
                                         Sizes{3, 640, 1664, Fp8Squares(6)}, Sizes{9, 128, 4224, Fp8Squares(4)},
                                         Sizes{16, 8576, 640, Fp8Squares(7)}, Sizes{4, 640, 9728, Fp8Squares(7)},
                                         Sizes{17, 576, 1600}, Sizes{32, 8512, 576}, Sizes{27, 64, 9728},
                                         Sizes{64, 64, 64}, Sizes{41, 1088, 320}, Sizes{64, 576, 1600},
                                         Sizes{19, 128, 13'120}, Sizes{2, 640, 9728, kFp8Rows},
                                         Sizes{1, 64, 64, Int4Groups(7)}, Sizes{1, 4096, 3072, Int4Groups(7)},
                                         Sizes{3, 576, 1600, Int4Groups(6)}, Sizes{8, 2560, 9728, Int4Groups(5)},
                                         Sizes{9, 1088, 4160, Int4Groups(7)}, Sizes{16, 8512, 1344, Int4Groups(4)},
                                         Sizes{37, 576, 1600, Int4Groups(7)}, Sizes{64, 640, 384, Fp8Squares(7)},
                                         Sizes{17, 64, 64, Int4Groups(7)}, Sizes{64, 2560, 1344, Int4Groups(4)},
                                         Sizes{24, 192, 13'120, Int4Groups(5)}, Sizes{19, 1152, 4224, Fp8Squares(4)},
                                         Sizes{33, 576, 1600, kFp8Rows}, Sizes{5, 192, 1600, Fp8Squares(7)},
                                         Sizes{8, 1024, 3072}, Sizes{7, 2048, 1536}, Sizes{2, 2880, 1024}),
                         [](const testing::TestParamInfo<Sizes>& test) {
                           return std::to_string(test.param.tokens) + "x" + std::to_string(test.param.hidden) + "x" +
                                  std::to_string(test.param.width) + "_" + NameOf(test.param.format);
                         });

}  // namespace
}  // namespace sfi::cuda
