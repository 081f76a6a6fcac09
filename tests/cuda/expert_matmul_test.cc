#include "kernels/cuda/expert_matmul.h"

#include <numeric>

#include "tests/cuda/matrix_test.h"
#include "worker/cuda/device_state.h"

namespace sfi::cuda {
namespace {

struct MixtureCase {
  int32_t tokens, live_tokens, per_token, hidden, width;
  Format format{};
  SharedChoice shared = SharedChoice::kNone;
};

class UngroupedMatmulTest : public MatrixTest, public testing::WithParamInterface<MixtureCase> {};

TEST_P(UngroupedMatmulTest, TheResidualAndItsNormMatchDoublePrecision) {
  constexpr int32_t kExperts = 9;
  constexpr int32_t kMatrices = kExperts + 1;
  const auto [tokens, live, per_token, hidden, width, format, shared] = GetParam();
  if (!HasDeepPipelines(Gpu().code_architecture)) GTEST_SKIP() << "needs a Hopper GPU and a build for 90a";
  Matrix gate_up = RandomMatrix(kMatrices * 2 * width, hidden, format);
  Matrix down = RandomMatrix(kMatrices * hidden, width, format);
  gate_up.on_device.outputs /= kMatrices;
  down.on_device.outputs /= kMatrices;

  const std::vector<Bf16> input = RandomBf16(size_t{1} * tokens * hidden, 1);
  std::vector<float> square_sums(size_t{1} * tokens * kSquareSumParts);
  for (int32_t token = 0; token < tokens; ++token) {
    square_sums[token * kSquareSumParts + 5] = static_cast<float>(hidden * (token + 1) * (token + 1));
  }
  const DeferredNorm norm{memory_.Copy<Bf16>(input), memory_.Copy<float>(square_sums), 0};
  const ExpertConfig experts{.count = kExperts, .per_token = per_token, .shared_size = width};
  const RoutingScratch scratch = AllocateMixture({.experts = experts}, tokens, memory_).routing;
  std::vector<float> logits(size_t{1} * tokens * (kExperts + kGateLogits));
  for (float& logit : logits) logit = std::normal_distribution<float>()(random_);
  Upload(scratch.logits, logits);
  const StepHeader* header = memory_.Copy<StepHeader>(std::vector<StepHeader>{{.num_decode_tokens = live}});
  const Routing routing{scratch, kExperts, per_token, {}, nullptr, hidden, tokens, header, shared};
  const std::vector<Bf16> gain = RandomBf16(hidden, 1);
  auto* residual = Poisoned<float>(tokens, hidden);
  Upload(residual, std::vector<float>(size_t{1} * live * hidden, 0.01F));
  AddUngroupedExperts(routing, gate_up.on_device, down.on_device, Poisoned<Bf16>(tokens * routing.Choices(), width),
                      residual, memory_.Copy<Bf16>(gain), norm, nullptr);

  const auto of_expert = [](const Matrix& all, int32_t expert) {
    return std::span(all.values).subspan(expert * all.on_device.size(), all.on_device.size());
  };
  RouteTokens(routing, nullptr, nullptr);  // routing_test.cc checks its choices
  const std::vector<ExpertChoice> choices = Download(scratch.choices, size_t{1} * live * routing.Choices());
  std::vector<double> expected(size_t{1} * live * hidden, 0.01);
  for (int32_t row = 0; row < live * routing.Choices(); ++row) {
    const int32_t token = row / routing.Choices();
    const int32_t expert = choices[row].expert;
    std::vector<double> normed(hidden);
    for (int32_t i = 0; i < hidden; ++i) normed[i] = Widen(input[token * hidden + i]) / (token + 1.0);
    const std::vector<double> activated = Gated(Multiply(of_expert(gate_up, expert), normed, hidden), width);
    const std::vector<double> outputs = Multiply(of_expert(down, expert), activated, width);
    for (int32_t i = 0; i < hidden; ++i) expected[token * hidden + i] += choices[row].weight * outputs[i];
  }
  ExpectOutput(residual, expected);

  square_sums = Download(norm.square_sums, square_sums.size());
  for (int32_t token = 0; token < live; ++token) {
    const std::span row = std::span(expected).subspan(size_t{1} * token * hidden, hidden);
    const std::span parts = std::span(square_sums).subspan(size_t{1} * token * kSquareSumParts, kSquareSumParts);
    EXPECT_NEAR(std::reduce(parts.begin(), parts.end()) / std::inner_product(row.begin(), row.end(), row.begin(), 0.0),
                1, kBf16Tolerance);
    for (int32_t i = 0; i < hidden; ++i) row[i] *= Widen(gain[i]);
  }
  EXPECT_LT(RelativeError<Bf16>(Download(norm.scaled, expected.size()), expected), kBf16Tolerance);
}

INSTANTIATE_TEST_SUITE_P(Awkward, UngroupedMatmulTest,
                         testing::Values(MixtureCase{1, 1, 1, 64, 64}, MixtureCase{1, 1, 8, 2048, 768},
                                         MixtureCase{4, 3, 3, 576, 192}, MixtureCase{2, 2, 7, 1152, 640, Fp8Squares(7)},
                                         MixtureCase{2, 1, 5, 576, 704, kFp8Rows},
                                         MixtureCase{1, 1, 8, 2048, 768, Int4Groups(7)},
                                         MixtureCase{2, 2, 8, 576, 704, Int4Groups(5)},
                                         MixtureCase{1, 1, 8, 2048, 512, Fp8Squares(7), SharedChoice::kGated},
                                         MixtureCase{4, 3, 3, 640, 384, Fp8Squares(7), SharedChoice::kGated},
                                         MixtureCase{3, 3, 4, 576, 192, {}, SharedChoice::kPlain}),
                         [](const testing::TestParamInfo<MixtureCase>& test) {
                           return std::to_string(test.param.tokens) + "x" + std::to_string(test.param.hidden) + "_" +
                                  NameOf(test.param.format);
                         });

}  // namespace
}  // namespace sfi::cuda
