#include "worker/model/weight_tensor.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <numeric>

#include "base/check.h"
#include "kernels/common/random_weight.h"
#include "worker/model/int4_tensor.h"
#include "worker/model/stored_values.h"

namespace sfi {
namespace {

const std::array<float, 256>& Fp8Values() {
  static const auto values = [] {
    std::array<float, 256> table{};
    for (size_t code = 0; code < table.size(); ++code) table[code] = DecodeFp8(static_cast<Fp8>(code));
    return table;
  }();
  return values;
}

// Of element `index` of the stored matrix.
float ScaleOf(const WeightTensor& tensor, int64_t index) {
  if (tensor.type == StoredType::kRandomFp8) return kRandomFp8Scale;
  const int64_t width = tensor.stored_columns();
  const QuantScheme& scheme = tensor.scheme;
  const int64_t block =
      index / width / scheme.block_rows * CeilDiv(width, scheme.block_columns) + index % width / scheme.block_columns;
  return LoadFloat(tensor.scales, tensor.scale_type, block);
}

int64_t StoredIndex(const WeightTensor& tensor, int64_t row, int64_t column) {
  return (tensor.first_row + row) * tensor.stored_columns() + tensor.first_column + column;
}

// Cuts a read into runs that lie together in one stored row and under one scale, and calls read(stored index, run).
template <typename T, typename Read>
void ForEachRun(const WeightTensor& tensor, int64_t first, std::span<T> out, Read read) {
  SFI_CHECK(first >= 0 && first + std::ssize(out) <= tensor.size());
  while (!out.empty()) {
    const int64_t column = first % tensor.columns;
    int64_t count = Min<int64_t>(std::ssize(out), tensor.columns - column);
    const int64_t block = tensor.scheme.block_columns;
    if (tensor.is_fp8()) count = Min(count, block - (tensor.first_column + column) % block);
    read(StoredIndex(tensor, first / tensor.columns, column), out.first(count));
    first += count;
    out = out.subspan(count);
  }
}

void ReadRunAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out) {
  const auto round_each = [&](auto value_at) {
    for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = FloatToBf16(value_at(first + i));
  };
  const auto shift_each = [&](auto value_at) {
    tensor.addend == 0 ? round_each(value_at) : round_each([&](int64_t i) { return tensor.addend + value_at(i); });
  };
  const auto scale_each = [&](auto code_at) {
    const float scale = ScaleOf(tensor, first);
    const std::array<float, 256>& values = Fp8Values();
    round_each([&](int64_t i) { return values[code_at(i)] * scale; });
  };
  if (tensor.transposed) {
    const int64_t start = first % tensor.stored_columns() * tensor.stored_rows() + first / tensor.stored_columns();
    return round_each(
        [&](int64_t i) { return LoadFloat(tensor.data, tensor.type, start + (i - first) * tensor.stored_rows()); });
  }
  switch (tensor.type) {
    case StoredType::kBf16:
      if (tensor.addend != 0) return shift_each([&](int64_t i) { return LoadFloat(tensor.data, tensor.type, i); });
      std::memcpy(out.data(), tensor.data + first * sizeof(uint16_t), out.size_bytes());
      break;
    case StoredType::kFp16:
      shift_each([&](int64_t i) { return Fp16ToFloat(LoadUnaligned<uint16_t>(tensor.data, i)); });
      break;
    case StoredType::kFp32:
      shift_each([&](int64_t i) { return LoadUnaligned<float>(tensor.data, i); });
      break;
    case StoredType::kFp8:
      scale_each([&](int64_t i) { return LoadUnaligned<Fp8>(tensor.data, i); });
      break;
    case StoredType::kRandom:
      shift_each([&](int64_t i) { return RandomWeight(tensor.random_key, i); });
      break;
    case StoredType::kRandomFp8:
      scale_each([&](int64_t i) { return RandomFp8Weight(tensor.random_key, i); });
      break;
    case StoredType::kInt4:
    case StoredType::kRandomInt4:
      DequantizeInt4(tensor, first / tensor.stored_columns(), first % tensor.stored_columns(), out);
      break;
  }
}

}  // namespace

int64_t WeightTensor::scale_block_rows() const {
  return scheme.block_rows == kWholeAxis ? kWholeAxis : std::gcd(scheme.block_rows, first_row);
}

int64_t WeightTensor::scale_block_columns() const {
  const int64_t block = scheme.block_columns == kWholeAxis ? kWholeAxis : std::gcd(scheme.block_columns, first_column);
  return is_int4() ? std::gcd(block, int64_t{kMaxInt4Group}) : block;
}

bool WeightTensor::suits_gpu_kernels() const {
  // A share of the columns has some of every group, in no regular runs.
  if (scheme.act_order && other_columns > 0) return false;
  return (is_fp8() || is_int4()) && std::gcd(scale_block_columns(), columns) % kLeastScaleColumns == 0;
}

WeightTensor WeightTensor::Rows(int64_t first, int64_t count) const {
  SFI_CHECK(first >= 0 && count >= 0 && first + count <= rows);
  WeightTensor part = *this;
  part.first_row += first;
  part.other_rows += rows - count;
  part.rows = count;
  return part;
}

WeightTensor WeightTensor::Columns(int64_t first, int64_t count) const {
  SFI_CHECK(first >= 0 && count >= 0 && first + count <= columns);
  WeightTensor part = *this;
  part.first_column += first;
  part.other_columns += columns - count;
  part.columns = count;
  return part;
}

void ReadAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out) {
  ForEachRun(tensor, first, out, [&](int64_t index, std::span<uint16_t> run) { ReadRunAsBf16(tensor, index, run); });
}

std::vector<float> ReadAsFloats(const WeightTensor& vector) {
  std::vector<float> values(vector.size());
  for (int64_t i = 0; i < vector.size(); ++i) {
    const int64_t index = StoredIndex(vector, 0, i);
    values[i] = vector.addend + (vector.type == StoredType::kRandom ? RandomWeight(vector.random_key, index)
                                                                    : LoadFloat(vector.data, vector.type, index));
  }
  return values;
}

void ReadAsFp8(const WeightTensor& tensor, int64_t first, std::span<Fp8> out) {
  SFI_CHECK(tensor.is_fp8());
  ForEachRun(tensor, first, out, [&](int64_t index, std::span<Fp8> run) {
    if (tensor.type == StoredType::kFp8) {
      std::memcpy(run.data(), tensor.data + index, run.size());
    } else {
      for (Fp8& code : run) code = RandomFp8Weight(tensor.random_key, index++);
    }
  });
}

BlockScales ReadScales(const WeightTensor& tensor) {
  SFI_CHECK(tensor.is_fp8());
  BlockScales scales{.block_rows = tensor.scale_block_rows(), .block_columns = tensor.scale_block_columns()};
  scales.blocks_across = CeilDiv(tensor.columns, scales.block_columns);
  for (int64_t row = 0; row < tensor.rows; row += scales.block_rows) {
    for (int64_t column = 0; column < tensor.columns; column += scales.block_columns) {
      scales.values.push_back(ScaleOf(tensor, StoredIndex(tensor, row, column)));
    }
  }
  return scales;
}

void ReleasePages(const WeightTensor& tensor) {
  if (tensor.file.empty() || tensor.size() == 0) return;
  // A fault also maps its neighbours, up to a huge page of them.
  constexpr int64_t kFaultBytes = int64_t{2} << 20U;
  const auto offset_of = [&](int64_t row) {
    return tensor.data - tensor.file.data() + row * tensor.stored_columns() * StoredBits(tensor.type) / 8;
  };
  // Some 4-bit formats are transposed too, so that any rows lie all over the stored matrix.
  const bool is_spread = tensor.transposed || tensor.is_int4();
  const int64_t first_row = is_spread ? 0 : tensor.first_row;
  const int64_t end_row = is_spread ? tensor.stored_rows() : first_row + tensor.rows;
  const int64_t begin = offset_of(first_row) / kFaultBytes * kFaultBytes;
  const int64_t end = Min<int64_t>(RoundUp(offset_of(end_row), kFaultBytes), std::ssize(tensor.file));
  madvise(const_cast<std::byte*>(tensor.file.data()) + begin, end - begin, MADV_DONTNEED);
}

}  // namespace sfi
