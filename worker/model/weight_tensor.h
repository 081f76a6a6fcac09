#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/fp8.h"
#include "worker/model/quantization.h"

namespace sfi {

enum class StoredType : int32_t { kBf16, kFp16, kFp32, kFp8, kInt4, kRandom, kRandomFp8, kRandomInt4 };

// A GPU keeps a quantised matrix as it is if every run of this many columns has one scale.
inline constexpr int64_t kLeastScaleColumns = 16;

// A row-major matrix, or a vector as one row. One that the architecture lacks has no elements. It may be a rectangle of
// a larger stored matrix: a rank's share, or a half of a fused one.
struct WeightTensor {
  StoredType type = StoredType::kBf16;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;  // the stored matrix, perhaps unaligned; null if it is random
  // Random: stored element i is RandomWeight(random_key, i), from kernels/common/random_weight.h.
  uint64_t random_key = 0;
  float addend = 0;  // for every element of a tensor that is not quantised

  int64_t first_row = 0;  // in the stored matrix
  int64_t first_column = 0;
  int64_t other_rows = 0;  // of the stored matrix, on both sides together
  int64_t other_columns = 0;
  bool transposed = false;          // the file has the stored matrix column by column; only for floats
  std::span<const std::byte> file;  // the mapping that `data` lies in, if it lies in one

  // For a quantised tensor. The arrays are those of the whole stored matrix, and null if it is random.
  QuantScheme scheme{};
  const std::byte* scales = nullptr;
  StoredType scale_type = StoredType::kFp32;
  const std::byte* zero_points = nullptr;
  const std::byte* column_groups = nullptr;  // an int32 for each column, with QuantScheme::act_order

  int64_t size() const { return rows * columns; }
  int64_t stored_rows() const { return rows + other_rows; }
  int64_t stored_columns() const { return columns + other_columns; }
  bool is_fp8() const { return type == StoredType::kFp8 || type == StoredType::kRandomFp8; }
  bool is_int4() const { return type == StoredType::kInt4 || type == StoredType::kRandomInt4; }

  // The largest blocks that start at the tensor's own first element and have one scale each. Where a share starts
  // inside a stored block, they are smaller and repeat the stored scales: from column 192 on, they are 64 wide. Each is
  // a power of two, up to 128 or for FP8 kWholeAxis.
  int64_t scale_block_rows() const;
  int64_t scale_block_columns() const;
  // Whether a GPU's kernels can read it without its being widened to bf16 first.
  bool suits_gpu_kernels() const;

  WeightTensor Rows(int64_t first, int64_t count) const;
  WeightTensor Columns(int64_t first, int64_t count) const;
};

// Writes elements [first, first + out.size()) as bf16 bit patterns, rounded to nearest. Scales are applied in float.
void ReadAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out);

// A whole vector as floats, for one whose differences bf16 would round away.
std::vector<float> ReadAsFloats(const WeightTensor& vector);

// Elements of an FP8 tensor, as they are stored.
void ReadAsFp8(const WeightTensor& tensor, int64_t first, std::span<Fp8> out);

// An FP8 tensor's scales, in the blocks of scale_block_rows and scale_block_columns. Nothing is quantised again.
struct BlockScales {
  int64_t block_rows = 0;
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
