#include "worker/model/int4_tensor.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "base/check.h"
#include "kernels/common/random_weight.h"
#include "worker/model/stored_values.h"

// A stored word holds eight 4-bit numbers. For a matrix of R rows, C columns and G groups in a row:
//
//   Format          Codes       Zero points  Scales  Order in a word, from its lowest bits
//   AWQ             [C][R / 8]  [G][R / 8]   [G][R]  0, 2, 4, 6, 1, 3, 5, 7, which is that of Int4Shift
//   GPTQ            [C / 8][R]  [G][R / 8]   [G][R]  0 to 7
//   pack-quantized  [R][C / 8]  [R / 8][G]   [R][G]  0 to 7
//   MXFP4           [R][C / 8]  none         [R][G]  0 to 7
//
// GPTQ's first version stores each zero point less one. pack-quantized stores signed numbers plus 8, codes and zero
// points alike, which leaves their difference as it is. MXFP4's codes are e2m1 numbers, and each scale is a byte with a
// float's exponent.
namespace sfi {
namespace {

constexpr int64_t kEight = kInt4WordColumns;
constexpr uint32_t kSymmetricZeroPoint = 8;

using Square = std::array<uint32_t, kEight>;  // a word for each of eight rows

// Exchanges the bits of `high` under mask << shift with those of `low` under mask.
void SwapBits(uint32_t& high, uint32_t& low, uint32_t mask, uint32_t shift) {
  const uint32_t difference = (high >> shift ^ low) & mask;
  high ^= difference << shift;
  low ^= difference;
}

// From the order 0 to 7 to that of Int4Shift.
uint32_t Interleave(uint32_t word) {
  SwapBits(word, word, 0x00F000F0, 4);
  SwapBits(word, word, 0x0000FF00, 8);
  return word;
}

// Number j of word i becomes number i of word j.
void Transpose(Square& words) {
  for (const int i : {0, 1, 2, 3}) SwapBits(words[i], words[i + 4], 0x0000FFFF, 16);
  for (const int i : {0, 1, 4, 5}) SwapBits(words[i], words[i + 2], 0x00FF00FF, 8);
  for (const int i : {0, 2, 4, 6}) SwapBits(words[i], words[i + 1], 0x0F0F0F0F, 4);
}

// The whole stored matrix of a tensor. Rows and columns are its own.
class StoredInt4 {
 public:
  explicit StoredInt4(const WeightTensor& tensor)
      : tensor_(tensor),
        format_(tensor.scheme.format),
        is_random_(tensor.type == StoredType::kRandomInt4),
        rows_(tensor.stored_rows()),
        row_words_(tensor.stored_columns() / kEight),
        groups_(CeilDiv(tensor.stored_columns(), tensor.scheme.block_columns)) {}

  uint32_t Code(int64_t row, int64_t column) const {
    if (is_awq()) return AwqWord(row, column) >> Int4Shift(row) & 15U;
    return RowWord(row, column) >> column % kEight * 4 & 15U;
  }

  // The codes of eight rows and columns from these multiples of 8 on, in the order of Int4Shift.
  Square Codes(int64_t row, int64_t column) const {
    Square words;
    if (!is_awq()) {
      for (int64_t i = 0; i < kEight; ++i) words[i] = Interleave(RowWord(row + i, column));
      return words;
    }
    Square by_place;
    for (int64_t i = 0; i < kEight; ++i) by_place[Int4Shift(i) / 4] = AwqWord(row, column + i);
    Transpose(by_place);
    for (int64_t i = 0; i < kEight; ++i) words[i] = by_place[Int4Shift(i) / 4];
    return words;
  }

  int64_t GroupOf(int64_t column) const {
    if (!tensor_.scheme.act_order) return column / tensor_.scheme.block_columns;
    return is_random_ ? column % groups_ : LoadUnaligned<int32_t>(tensor_.column_groups, column);
  }

  // Before its scale.
  float Value(uint32_t code, float zero_point) const {
    static constexpr std::array<float, 16> kE2m1 = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
    return is_mxfp4() ? kE2m1[code] : static_cast<float>(code) - zero_point;
  }

  Int4Group Group(int64_t row, int64_t group) const {
    return is_mxfp4() ? std::bit_cast<uint32_t>(Scale(row, group))
                      : PackInt4Group(Scale(row, group), ZeroPoint(row, group));
  }

  float Scale(int64_t row, int64_t group) const {
    if (is_mxfp4()) {
      const int64_t index = row * groups_ + group;
      const uint32_t exponent = is_random_ ? 119 + index % 2 : LoadUnaligned<uint8_t>(tensor_.scales, index);
      return std::bit_cast<float>(exponent << 23U);
    }
    if (is_random_) return RandomInt4Scale(tensor_.random_key, row * groups_ + group);
    const bool by_row = format_ == QuantFormat::kPackQuantized;
    return LoadFloat(tensor_.scales, tensor_.scale_type, by_row ? row * groups_ + group : group * rows_ + row);
  }

  uint32_t ZeroPoint(int64_t row, int64_t group) const {
    if (is_random_) return RandomInt4ZeroPoint(tensor_.random_key, row * groups_ + group);
    if (!tensor_.scheme.has_zero_points) return kSymmetricZeroPoint;
    const bool by_row = format_ == QuantFormat::kPackQuantized;
    const int64_t index = by_row ? row / kEight * groups_ + group : (group * rows_ + row) / kEight;
    const auto word = LoadUnaligned<uint32_t>(tensor_.zero_points, index);
    const uint32_t stored = word >> (is_awq() ? Int4Shift(row) : row % kEight * 4);
    return (stored + (format_ == QuantFormat::kGptq ? 1 : 0)) & 15U;
  }

 private:
  bool is_mxfp4() const { return format_ == QuantFormat::kMxfp4; }
  bool is_awq() const { return format_ == QuantFormat::kAwq && !is_random_; }

  uint32_t AwqWord(int64_t row, int64_t column) const {
    return LoadUnaligned<uint32_t>(tensor_.data, (column * rows_ + row) / kEight);
  }

  uint32_t RowWord(int64_t row, int64_t column) const {
    const int64_t word = column / kEight;
    if (is_random_) return RandomInt4Word(tensor_.random_key, row * row_words_ + word);
    const bool by_row = format_ == QuantFormat::kPackQuantized || is_mxfp4();
    return LoadUnaligned<uint32_t>(tensor_.data, by_row ? row * row_words_ + word : word * rows_ + row);
  }

  const WeightTensor& tensor_;
  QuantFormat format_;
  bool is_random_;
  int64_t rows_;
  int64_t row_words_;
  int64_t groups_;
};

void ReorderCodes(std::span<const int32_t> order, std::span<uint32_t> row) {
  const std::vector<uint32_t> before(row.begin(), row.end());
  std::ranges::fill(row, 0);
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    row[place / kEight] |= (before[order[place] / kEight] >> Int4Shift(order[place]) & 15U) << Int4Shift(place);
  }
}

}  // namespace

void DequantizeInt4(const WeightTensor& tensor, int64_t row, int64_t column, std::span<uint16_t> out) {
  const StoredInt4 stored(tensor);
  const int64_t run = tensor.scheme.act_order ? 1 : tensor.scheme.block_columns;
  while (!out.empty()) {
    const int64_t group = stored.GroupOf(column);
    const float scale = stored.Scale(row, group);
    const auto zero_point = static_cast<float>(stored.ZeroPoint(row, group));
    const int64_t count = Min<int64_t>(std::ssize(out), run - column % run);
    for (uint16_t& weight : out.first(count)) {
      weight = FloatToBf16(stored.Value(stored.Code(row, column++), zero_point) * scale);
    }
    out = out.subspan(count);
  }
}

std::optional<std::vector<int32_t>> ColumnsByGroup(const WeightTensor& tensor) {
  std::vector<int32_t> order(tensor.scheme.act_order ? tensor.columns : 0);
  std::iota(order.begin(), order.end(), 0);
  const StoredInt4 stored(tensor);
  const auto group_of = [&](int32_t column) { return stored.GroupOf(tensor.first_column + column); };
  std::ranges::stable_sort(order, {}, group_of);
  const int64_t run = tensor.scale_block_columns();
  for (int64_t place = 0; place < std::ssize(order); ++place) {
    if (group_of(order[place]) != group_of(order[place / run * run])) return std::nullopt;
  }
  if (std::ranges::is_sorted(order)) order.clear();
  return order;
}

Int4Group PackInt4Group(float scale, uint32_t zero_point) {
  return uint32_t{FloatToBf16(scale * kInt4Shortfall)} << 16U |
         FloatToBf16(-static_cast<float>(zero_point) / kInt4Shortfall);
}

void ReadInt4Codes(const WeightTensor& tensor, std::span<const int32_t> order, std::span<uint32_t> out) {
  // So many rows at a time use whole cache lines of a transposed format, and stay in the cache themselves.
  constexpr int64_t kBandRows = 128;
  const int64_t row_words = Int4RowWords(tensor.columns);
  SFI_CHECK(tensor.first_row % kEight == 0 && tensor.rows % kEight == 0 && std::ssize(out) == tensor.rows * row_words);
  const StoredInt4 stored(tensor);
  std::ranges::fill(out, 0);
  for (int64_t band = 0; band < tensor.rows; band += kBandRows) {
    for (int64_t word = 0; word < tensor.columns / kEight; ++word) {
      for (int64_t row = band; row < Min(band + kBandRows, tensor.rows); row += kEight) {
        const Square codes = stored.Codes(tensor.first_row + row, tensor.first_column + word * kEight);
        for (int64_t i = 0; i < kEight; ++i) out[(row + i) * row_words + word] = codes[i];
      }
    }
  }
  for (int64_t row = 0; !order.empty() && row < tensor.rows; ++row) {
    ReorderCodes(order, out.subspan(row * row_words, row_words));
  }
}

void ReadInt4Groups(const WeightTensor& tensor, std::span<const int32_t> order, int64_t group_columns,
                    std::span<Int4Group> out) {
  const int64_t across = Int4RowGroups(tensor.columns, group_columns);
  SFI_CHECK(std::ssize(out) == tensor.rows * across);
  const StoredInt4 stored(tensor);
  std::ranges::fill(out, 0);
  for (int64_t index = 0; index * group_columns < tensor.columns; ++index) {
    const int64_t place = index * group_columns;
    const int64_t group = stored.GroupOf(tensor.first_column + (order.empty() ? place : order[place]));
    for (int64_t row = 0; row < tensor.rows; ++row) {
      out[row * across + index] = stored.Group(tensor.first_row + row, group);
    }
  }
}

}  // namespace sfi
