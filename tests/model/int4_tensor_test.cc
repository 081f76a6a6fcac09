#include "worker/model/int4_tensor.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "kernels/cpu/bf16.h"

namespace sfi {
namespace {

// tests/parity holds ReadAsBf16 to each format. This holds what a GPU gets to ReadAsBf16.
class Int4TensorTest : public testing::TestWithParam<QuantFormat> {
 protected:
  static constexpr int64_t kRows = 152;
  static constexpr int64_t kColumns = 384;

  // Random bits for codes and zero points, and scales that leave nothing to round.
  WeightTensor Stored(int64_t group, bool act_order) {
    std::ranges::generate(words_, std::ref(random_));
    for (float& scale : scales_) scale = static_cast<float>(1 + random_() % 17) / 64;
    for (int64_t column = 0; column < kColumns; ++column) column_groups_[column] = static_cast<int32_t>(column / group);
    std::ranges::shuffle(column_groups_, random_);
    return {.type = StoredType::kInt4,
            .rows = kRows,
            .columns = kColumns,
            .data = reinterpret_cast<const std::byte*>(words_.data()),
            .scheme = {GetParam(), 1, group, /*has_zero_points=*/true, act_order},
            .scales = reinterpret_cast<const std::byte*>(scales_.data()),
            .zero_points = reinterpret_cast<const std::byte*>(words_.data() + 7),
            .column_groups = reinterpret_cast<const std::byte*>(column_groups_.data())};
  }

  static void ExpectPacksItsWeights(const WeightTensor& tensor) {
    ASSERT_TRUE(tensor.suits_gpu_kernels());
    const std::vector<int32_t> order = ColumnsByGroup(tensor).value();
    EXPECT_EQ(order.empty(), !tensor.scheme.act_order);
    const int64_t group_columns = tensor.scale_block_columns();
    const int64_t row_words = Int4RowWords(tensor.columns);
    const int64_t across = Int4RowGroups(tensor.columns, group_columns);
    std::vector<uint32_t> codes(tensor.rows * row_words);
    std::vector<Int4Group> groups(tensor.rows * across, ~0U);
    ReadInt4Codes(tensor, order, codes);
    ReadInt4Groups(tensor, order, group_columns, groups);
    std::vector<uint16_t> expected(tensor.size());
    ReadAsBf16(tensor, 0, expected);
    for (int64_t row = 0; row < tensor.rows; ++row) {
      for (int64_t place = 0; place < tensor.columns; ++place) {
        const uint32_t code = codes[row * row_words + place / 8] >> Int4Shift(place) & 15U;
        const Int4Group group = groups[row * across + place / group_columns];
        const double weight = (code / kInt4Shortfall + Bf16ToFloat(group & 0xFFFFU)) * Bf16ToFloat(group >> 16U);
        ASSERT_EQ(weight, Bf16ToFloat(expected[row * tensor.columns + (order.empty() ? place : order[place])]))
            << row << ", " << place;
      }
      EXPECT_EQ(groups[(row + 1) * across - 1], 0U) << "padding";
    }
  }

  std::mt19937 random_{3};
  std::vector<uint32_t> words_ = std::vector<uint32_t>(kRows * kColumns / 8);
  std::vector<float> scales_ = std::vector<float>(kRows * kColumns / 16);
  std::vector<int32_t> column_groups_ = std::vector<int32_t>(kColumns);
};

TEST_P(Int4TensorTest, SharesMayCutThroughGroups) {
  for (const int64_t group : {int64_t{32}, int64_t{48}, int64_t{128}, kWholeAxis}) {
    const WeightTensor whole = Stored(group, /*act_order=*/false);
    ExpectPacksItsWeights(whole);
    ExpectPacksItsWeights(whole.Rows(24, 64).Columns(192, 112));
    EXPECT_FALSE(whole.Columns(24, 24).suits_gpu_kernels());
  }
}

TEST_P(Int4TensorTest, ColumnsInActivationOrderAreSortedByGroup) {
  const WeightTensor whole = Stored(64, /*act_order=*/true);
  ExpectPacksItsWeights(whole.Rows(8, 136));
  EXPECT_FALSE(whole.Columns(0, 192).suits_gpu_kernels());
  column_groups_[0] = (column_groups_[0] + 1) % 6;
  EXPECT_EQ(ColumnsByGroup(whole), std::nullopt) << "groups of unequal sizes";
}

INSTANTIATE_TEST_SUITE_P(, Int4TensorTest,
                         testing::Values(QuantFormat::kAwq, QuantFormat::kGptq, QuantFormat::kGptqV2,
                                         QuantFormat::kPackQuantized));

}  // namespace
}  // namespace sfi
