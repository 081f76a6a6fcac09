#pragma once

#include <cstddef>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/common/fp8.h"

namespace sfi {

enum class StoredType : int32_t { kBf16, kFp16, kFp32, kFp8, kRandom, kRandomFp8 };

// Of a type that a file holds.
constexpr int64_t StoredBytes(StoredType type) {
  return type == StoredType::kFp32 ? 4 : type == StoredType::kFp8 ? 1 : 2;
}

// A stored FP8 matrix has a scale for each square of this many rows and columns, and for the part squares at its edges.
inline constexpr int64_t kScaleBlock = 128;

// A row-major matrix, or a vector as one row. One that the architecture lacks has no elements. It may be a rectangle of
// a larger stored matrix: a rank's share, or a half of a fused one.
struct WeightTensor {
  StoredType type = StoredType::kBf16;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;  // the stored matrix, perhaps unaligned; null if it is random
  // Random: stored element i is random_center + RandomWeight(random_key, i), from kernels/common/random_weight.h.
  uint64_t random_key = 0;
  float random_center = 0;

  int64_t first_row = 0;  // in the stored matrix
  int64_t first_column = 0;
  int64_t other_columns = 0;          // of the stored matrix, on both sides together
  const std::byte* scales = nullptr;  // of the whole stored matrix, if that is kFp8; they multiply its elements
  StoredType scale_type = StoredType::kFp32;
  std::span<const std::byte> file;  // the mapping that `data` lies in, if it lies in one

  int64_t size() const { return rows * columns; }
  int64_t stored_columns() const { return columns + other_columns; }
  bool is_fp8() const { return type == StoredType::kFp8 || type == StoredType::kRandomFp8; }
  // Of BlockScales.
  int64_t scale_block_rows() const { return std::gcd(kScaleBlock, first_row); }
  int64_t scale_block_columns() const { return std::gcd(kScaleBlock, first_column); }

  WeightTensor Rows(int64_t first, int64_t count) const;
  WeightTensor Columns(int64_t first, int64_t count) const;
};

// Writes elements [first, first + out.size()) as bf16 bit patterns, rounded to nearest. FP8 is first scaled, in float.
void ReadAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out);

// A whole vector as floats, for one whose differences bf16 would round away.
std::vector<float> ReadAsFloats(const WeightTensor& vector);

// Elements of an FP8 tensor, as they are stored.
void ReadAsFp8(const WeightTensor& tensor, int64_t first, std::span<Fp8> out);

// An FP8 tensor's scales, in blocks that start at its own first element. Where a share starts inside a stored block,
// they are smaller and repeat the stored scales: from column 192 on, they are 64 wide. Nothing is quantised again.
struct BlockScales {
  int64_t block_rows = 0;  // each divides kScaleBlock
  int64_t block_columns = 0;
  int64_t blocks_across = 0;
  std::vector<float> values;  // row-major

  float At(int64_t row, int64_t column) const {
    return values[row / block_rows * blocks_across + column / block_columns];
  }
};

BlockScales ReadScales(const WeightTensor& tensor);

// Takes the pages that reading a tensor has mapped out of this process's memory. It can still be read again.
void ReleasePages(const WeightTensor& tensor);

}  // namespace sfi
