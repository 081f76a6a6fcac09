#include "kernels/cpu/attention_kernel.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <type_traits>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_kernel.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/kv_block_inl.h"
#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {
namespace {

constexpr int32_t kTileRows = 6;
constexpr int64_t kTileVectors = kHas32Registers ? 4 : 2;
// Up to this many rows, each tile widens keys and values for itself, in registers. That suits decode, which waits for
// memory. More rows share one widened copy.
constexpr int32_t kMostRowsInPlace = 2 * kTileRows;

template <typename T>
struct Strided {
  T* data;
  int64_t stride;

  T* Row(int64_t row) const { return data + row * stride; }
  HWY_INLINE Floats Load(int64_t row, int64_t column) const { return hn::LoadU(kFloats, Row(row) + column); }
};

// c[rows][columns] = a[rows][depth] * b[depth][columns], plus the old c if `add`.
template <int32_t kRows, typename Matrix>
void MultiplyTile(int32_t rows, int64_t depth, int64_t columns, Strided<const float> a, const Matrix& b,
                  Strided<float> c, bool add) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTile<kRows - 1>(rows, depth, columns, a, b, c, add);
  }
  for (int64_t column = 0; column < columns; column += kTileVectors * kLanes) {
    Floats sums[kRows][kTileVectors];
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        sums[row][v] = add ? c.Load(row, column + v * kLanes) : hn::Zero(kFloats);
      }
    }
    for (int64_t k = 0; k < depth; ++k) {
      Floats right[kTileVectors];
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) right[v] = b.Load(k, column + v * kLanes);
      if constexpr (std::is_same_v<Matrix, Block>) b.PrefetchValues(k, column, kTileVectors * kLanes);
      SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
        const Floats left = hn::Set(kFloats, a.Row(row)[k]);
        SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
      }
    }
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        hn::StoreU(sums[row][v], kFloats, c.Row(row) + column + v * kLanes);
      }
    }
  }
}

// logits[rows][kBlockTokens] = queries[rows][head_dim] * keys, read from the pool.
template <int32_t kRows>
void MultiplyKeysInPlace(int32_t rows, Strided<const float> queries, const Block& block, float* HWY_RESTRICT logits) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyKeysInPlace<kRows - 1>(rows, queries, block, logits);
  }
  for (int64_t token = 0; token < kBlockTokens; token += kLanes) {
    Floats even[kRows];
    Floats odd[kRows];
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) even[row] = odd[row] = hn::Zero(kFloats);
    for (int64_t dim = 0; dim < queries.stride; dim += 2 * kLanes) {
      Words pairs[kLanes];
      block.LoadKeys(token, dim, pairs);
      SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
        SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
          const float* query = queries.Row(row) + dim + 2 * i;
          even[row] = hn::MulAdd(hn::Set(kFloats, query[0]), LowHalves(pairs[i]), even[row]);
          odd[row] = hn::MulAdd(hn::Set(kFloats, query[1]), HighHalves(pairs[i]), odd[row]);
        }
      }
    }
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      hn::Store(hn::Add(even[row], odd[row]), kFloats, logits + row * kBlockTokens + token);
    }
  }
}

// One row's softmax so far, relative to the largest logit so far.
struct RunningSoftmax {
  float largest = -FLT_MAX;
  float sums[kLanes] = {};

  // Turns a block's logits into weights, and rescales `out` if they hold a new largest one.
  HWY_INLINE void Absorb(float* HWY_RESTRICT logits, uint64_t visible, std::span<float> out) {
    for (uint64_t hidden = ~visible; hidden != 0; hidden &= hidden - 1) logits[std::countr_zero(hidden)] = -INFINITY;
    Floats maxima = hn::Load(kFloats, logits);
    SFI_UNROLL for (int64_t i = kLanes; i < kBlockTokens; i += kLanes) {
      maxima = hn::Max(maxima, hn::Load(kFloats, logits + i));
    }
    Floats total = hn::LoadU(kFloats, sums);
    if (!hn::AllFalse(kFloats, hn::Gt(maxima, hn::Set(kFloats, largest)))) {
      const float raised = LargestOf(maxima);
      const Floats scale = ExpOfNonPositive(hn::Set(kFloats, largest - raised));
      largest = raised;
      total = hn::Mul(total, scale);
      for (size_t i = 0; i < out.size(); i += kLanes) {
        hn::StoreU(hn::Mul(hn::LoadU(kFloats, &out[i]), scale), kFloats, &out[i]);
      }
    }
    const Floats shift = hn::Set(kFloats, largest);
    SFI_UNROLL for (int64_t i = 0; i < kBlockTokens; i += kLanes) {
      const Floats weights = ExpOfNonPositive(hn::Sub(hn::Load(kFloats, logits + i), shift));
      total = hn::Add(total, weights);
      hn::Store(weights, kFloats, logits + i);
    }
    hn::StoreU(total, kFloats, sums);
  }
};

}  // namespace

void AttendKernel(const QueryRows& queries, std::span<const MaskedCell> cells, CausalLimit limit, float* out,
                  float* log_sums) {
  const int64_t head_dim = queries.head_dim;
  HWY_ALIGN float keys[kMaxHeadDim * kBlockTokens];
  HWY_ALIGN float values[kBlockTokens * kMaxHeadDim];
  HWY_ALIGN float weights[kTileRows * kBlockTokens];
  const bool in_place = queries.count <= kMostRowsInPlace;
  std::vector<RunningSoftmax> softmax(queries.count);
  std::fill_n(out, queries.count * head_dim, 0.0F);

  for (int64_t first_cell = 0; first_cell < std::ssize(cells); first_cell += kBlockCells) {
    const Block block(cells, first_cell, head_dim);
    const int64_t first_visible = limit.first_visible - first_cell * kPageTokens;
    const auto visible_to = [&](int32_t row) {
      return block.Visible(first_visible >= kBlockTokens ? first_visible : first_visible + row / limit.group);
    };
    if (!in_place) {
      block.WidenKeys(keys);
      block.WidenValues(values);
    }
    for (int32_t first_row = 0; first_row < queries.count; first_row += kTileRows) {
      const int32_t rows = Min(kTileRows, queries.count - first_row);
      if (visible_to(first_row + rows - 1) == 0) continue;
      const Strided<const float> tile{queries.values + first_row * head_dim, head_dim};
      const Strided<float> tile_out{out + first_row * head_dim, head_dim};
      if (in_place) {
        MultiplyKeysInPlace<kTileRows>(rows, tile, block, weights);
      } else {
        MultiplyTile<kTileRows>(rows, head_dim, kBlockTokens, tile, Strided<float>{keys, kBlockTokens},
                                {weights, kBlockTokens}, /*add=*/false);
      }
      for (int32_t row = 0; row < rows; ++row) {
        softmax[first_row + row].Absorb(weights + int64_t{row} * kBlockTokens, visible_to(first_row + row),
                                        std::span(tile_out.Row(row), head_dim));
      }
      if (in_place) {
        MultiplyTile<kTileRows>(rows, kBlockTokens, head_dim, {weights, kBlockTokens}, block, tile_out, /*add=*/true);
      } else {
        MultiplyTile<kTileRows>(rows, kBlockTokens, head_dim, {weights, kBlockTokens}, Strided<float>{values, head_dim},
                                tile_out, /*add=*/true);
      }
    }
  }

  for (int32_t row = 0; row < queries.count; ++row, out += head_dim) {
    const float sum = SumOf(hn::LoadU(kFloats, softmax[row].sums));
    log_sums[row] = softmax[row].largest + std::log(sum);
    const Floats scale = hn::Set(kFloats, sum == 0 ? 0 : 1 / sum);
    for (int64_t i = 0; i < head_dim; i += kLanes) {
      hn::StoreU(hn::Mul(hn::LoadU(kFloats, out + i), scale), kFloats, out + i);
    }
  }
}

void LogitsKernel(const QueryRows& queries, std::span<const MaskedCell> cells, float* logits, int64_t stride) {
  const int64_t head_dim = queries.head_dim;
  HWY_ALIGN float keys[kMaxHeadDim * kBlockTokens];
  for (int64_t first_cell = 0; first_cell < std::ssize(cells); first_cell += kBlockCells) {
    Block(cells, first_cell, head_dim).WidenKeys(keys);
    for (int32_t row = 0; row < queries.count; row += kTileRows) {
      MultiplyTile<kTileRows>(Min(kTileRows, queries.count - row), head_dim, kBlockTokens,
                              {queries.values + row * head_dim, head_dim}, Strided<float>{keys, kBlockTokens},
                              {logits + row * stride + first_cell * kPageTokens, stride}, /*add=*/false);
    }
  }
}

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sfi {

HWY_EXPORT(AttendKernel);
HWY_EXPORT(LogitsKernel);

void AttendToCells(const QueryRows& queries, std::span<const MaskedCell> cells, CausalLimit limit, float* out,
                   float* log_sums) {
  HWY_DYNAMIC_DISPATCH(AttendKernel)(queries, cells, limit, out, log_sums);
}

void ComputeLogits(const QueryRows& queries, std::span<const MaskedCell> cells, float* logits, int64_t stride) {
  HWY_DYNAMIC_DISPATCH(LogitsKernel)(queries, cells, logits, stride);
}

}  // namespace sfi
#endif
