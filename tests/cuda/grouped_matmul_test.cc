#include "kernels/cuda/grouped_matmul.h"

#include <numbers>
#include <tuple>

#include "kernels/cuda/widen_weights.h"
#include "tests/cuda/matrix_test.h"

namespace sfi::cuda {
namespace {

using Case = std::tuple<TileSize, Format, int32_t>;  // and the number of inputs

class GroupedMatmulTest : public MatrixTest, public testing::WithParamInterface<Case> {
 protected:
  static constexpr int32_t kOutputs = 208;  // no number of whole blocks, with a gate or without
};

TEST_P(GroupedMatmulTest, GatheredGroupsMatchDoublePrecision) {
  const auto [size, format, inputs] = GetParam();
  constexpr int32_t kGroups = 4;
  constexpr int32_t kTokens = 37;
  const auto full = static_cast<int32_t>(size);
  const int32_t rows = 2 * full + 7;
  // The last tile is past the count, as a stale one would be.
  const std::vector<TokenTile> tiles = {
      {0, 0, 1}, {2, 1, full}, {2, full + 1, 9}, {3, full + 10, full - 3}, {1, rows, 1}};
  Matrix all = RandomMatrix(kGroups * kOutputs, inputs, format);
  all.on_device.outputs = kOutputs;
  const std::vector<Bf16> input = RandomBf16(size_t{1} * kTokens * inputs, 1);
  std::vector<int32_t> input_rows(rows + 1);
  for (int32_t& token : input_rows) token = static_cast<int32_t>(random_() % kTokens);
  std::vector<float> scales(kTokens);
  for (float& scale : scales) scale = static_cast<float>(1 + random_() % 4) / 4;

  const TileList list{memory_.Copy<TokenTile>(tiles), memory_.Copy<int32_t>(std::vector{4}), 5, size, kGroups};
  GroupedProduct product{all.on_device,         memory_.Copy<Bf16>(input),         Poisoned<Bf16>(rows, kOutputs),
                         GroupedEnding::kStore, memory_.Copy<int32_t>(input_rows), memory_.Copy<float>(scales)};
  GroupedProduct gated = product;
  gated.ending = GroupedEnding::kGate;
  gated.output = Poisoned<Bf16>(rows, kOutputs / 2);
  GroupedProduct gelu_gated = product;
  gelu_gated.ending = GroupedEnding::kGeluGate;
  gelu_gated.output = Poisoned<Bf16>(rows, kOutputs / 2);
  MultiplyGroups(gelu_gated, list, nullptr);
  MultiplyGroups(product, list, nullptr);
  gated.follows_product = true;
  MultiplyGroups(gated, list, nullptr);

  const std::vector<double> wide_input = Widened(input);
  const size_t elements = all.on_device.size();
  std::vector<double> sums;
  for (const TokenTile& tile : std::span(tiles).first(4)) {
    for (const int32_t token : std::span(input_rows).subspan(tile.first, tile.count)) {
      for (const double sum : Multiply(std::span(all.values).subspan(tile.group * elements, elements),
                                       std::span(wide_input).subspan(size_t{1} * token * inputs, inputs), inputs)) {
        sums.push_back(sum * scales[token]);
      }
    }
  }
  ExpectOutput(static_cast<Bf16*>(product.output), sums);
  ExpectOutput(static_cast<Bf16*>(gated.output), Gated(sums, kOutputs / 2));
  const auto gelu = [](double x) {
    return x / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  };
  ExpectOutput(static_cast<Bf16*>(gelu_gated.output), Gated(sums, kOutputs / 2, gelu));
}

INSTANTIATE_TEST_SUITE_P(Awkward, GroupedMatmulTest,
                         testing::Combine(testing::Values(TileSize::kSmall, TileSize::kMedium, TileSize::kLarge),
                                          testing::Values(Format{}, Fp8Squares(4), Fp8Squares(7), kFp8Rows,
                                                          Int4Groups(4), Int4Groups(7)),
                                          testing::Values(16, 192, 1200)),
                         [](const testing::TestParamInfo<Case>& test) {
                           return std::to_string(static_cast<int>(std::get<0>(test.param))) + "x" +
                                  std::to_string(std::get<2>(test.param)) + "_" + NameOf(std::get<1>(test.param));
                         });

TEST_F(MatrixTest, OneGroupAddsToFloats) {
  constexpr int32_t kOutputs = 136;
  constexpr int32_t kInputs = 400;
  const Matrix matrix = RandomMatrix(kOutputs, kInputs, Fp8Squares(6));
  for (const int32_t tokens : {1, 16, 17, 64}) {
    const std::vector<Bf16> input = RandomBf16(size_t{1} * tokens * kInputs, 1);
    auto* output = Poisoned<float>(tokens, kOutputs);
    Upload(output, std::vector<float>(size_t{1} * tokens * kOutputs, 0.5F));
    MultiplyOneGroup({matrix.on_device, memory_.Copy<Bf16>(input), output, GroupedEnding::kAdd}, tokens, nullptr);
    std::vector<double> sums = Multiply(matrix.values, Widened(input), kInputs);
    for (double& sum : sums) sum += 0.5;
    ExpectOutput(output, sums);
  }
}

// These scales leave nothing to round, so even the subnormal codes must be exact.
TEST_F(MatrixTest, WideningIsExact) {
  for (const Format format : {Fp8Squares(5), kFp8Rows, Int4Groups(5)}) {
    const Matrix matrix = RandomMatrix(70, 1200, format);
    auto* target = Poisoned<Bf16>(70, 1200);
    WidenMatrix(matrix.on_device, target, nullptr);
    EXPECT_EQ(Widened(Download(target, matrix.values.size())), matrix.values) << NameOf(format);
  }
}

}  // namespace
}  // namespace sfi::cuda
