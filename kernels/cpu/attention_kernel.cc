#include "kernels/cpu/attention_kernel.h"

#include <algorithm>
#include <bit>
#include <cfloat>
#include <cmath>
#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention_kernel.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {
namespace {

constexpr int64_t kBlockCells = kBlockTokens / kPageTokens;
constexpr int32_t kTileRows = 6;
constexpr int64_t kTileVectors = kHas32Registers ? 4 : 2;
constexpr int64_t kLineElements = 64 / sizeof(uint16_t);

template <typename T>
struct Strided {
  T* data;
  int64_t stride;
};

// c[rows][columns] = a[rows][depth] * b[depth][columns], plus the old c if `add`.
template <int32_t kRows>
void MultiplyTile(int32_t rows, int64_t depth, int64_t columns, Strided<const float> a, const float* b,
                  Strided<float> c, bool add) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTile<kRows - 1>(rows, depth, columns, a, b, c, add);
  }
  for (int64_t column = 0; column < columns; column += kTileVectors * kLanes) {
    Floats sums[kRows][kTileVectors];
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        sums[row][v] = add ? hn::LoadU(kFloats, c.data + row * c.stride + column + v * kLanes) : hn::Zero(kFloats);
      }
    }
    for (int64_t k = 0; k < depth; ++k) {
      Floats right[kTileVectors];
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        right[v] = hn::Load(kFloats, b + k * columns + column + v * kLanes);
      }
      SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
        const Floats left = hn::Set(kFloats, a.data[row * a.stride + k]);
        SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) sums[row][v] = hn::MulAdd(left, right[v], sums[row][v]);
      }
    }
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      SFI_UNROLL for (int64_t v = 0; v < kTileVectors; ++v) {
        hn::StoreU(sums[row][v], kFloats, c.data + row * c.stride + column + v * kLanes);
      }
    }
  }
}

HWY_INLINE void Transpose([[maybe_unused]] Words (&square)[kLanes]) {
#if HWY_TARGET != HWY_SCALAR
  // Each round rotates the bits of an element's index by one.
  SFI_UNROLL for (int32_t round = 0; round < std::countr_zero(uint64_t{kLanes}); ++round) {
    Words next[kLanes];
    SFI_UNROLL for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kWords, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kWords, square[2 * i + 1], square[2 * i]);
    }
    SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

// Up to kBlockCells cells. A short block repeats its last cell, with nothing visible.
class Block {
 public:
  Block(std::span<const MaskedCell> cells, int64_t first, int64_t head_dim) : head_dim_(head_dim) {
    const int64_t last = std::ssize(cells) - 1;
    for (int64_t i = 0; i < kBlockCells; ++i) {
      elements_[i] = cells[Min(first + i, last)].elements;
      upcoming_[i] = cells[Min(first + i + kBlockCells, last)].elements;
      if (first + i <= last) mask_ |= uint64_t{cells[first + i].mask} << static_cast<uint64_t>(i * kPageTokens);
    }
  }

  // Which of the first `count` tokens are visible.
  uint64_t Visible(int64_t count) const {
    return count >= kBlockTokens ? mask_ : mask_ & ((uint64_t{1} << static_cast<uint64_t>(Max<int64_t>(count, 0))) - 1);
  }

  // keys: [head_dim][kBlockTokens]
  void WidenKeys(float* HWY_RESTRICT keys) const {
    for (int64_t token = 0; token < kBlockTokens; token += kLanes) {
      for (int64_t dim = 0; dim < head_dim_; dim += 2 * kLanes) {
        Words square[kLanes];
        SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
          const int64_t offset = (token % kPageTokens + i) * head_dim_ + dim;
          square[i] = LoadWords(elements_[token / kPageTokens] + offset);
          if (dim % kLineElements == 0) __builtin_prefetch(upcoming_[token / kPageTokens] + offset, 0, 2);
        }
        Transpose(square);
        SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
          hn::Store(LowHalves(square[i]), kFloats, keys + (dim + 2 * i) * kBlockTokens + token);
          hn::Store(HighHalves(square[i]), kFloats, keys + (dim + 2 * i + 1) * kBlockTokens + token);
        }
      }
    }
  }

  // values: [kBlockTokens][head_dim]. Hidden ones become zeros, since a weight of zero would not cancel a stale NaN.
  void WidenValues(float* HWY_RESTRICT values) const {
    const hn::Rebind<uint16_t, WordTag> narrow;
    for (int64_t token = 0; token < kBlockTokens; ++token, values += head_dim_) {
      const int64_t offset = (kPageTokens + token % kPageTokens) * head_dim_;
      const uint16_t* from = elements_[token / kPageTokens] + offset;
      for (int64_t line = 0; line < head_dim_; line += kLineElements) {
        __builtin_prefetch(upcoming_[token / kPageTokens] + offset + line, 0, 2);
        SFI_UNROLL for (int64_t i = 0; i < kLineElements; i += kLanes) {
          hn::Store(LowHalves(hn::PromoteTo(kWords, hn::LoadU(narrow, from + line + i))), kFloats, values + line + i);
        }
      }
      if ((mask_ >> static_cast<uint64_t>(token) & 1U) == 0) std::fill_n(values, head_dim_, 0.0F);
    }
  }

 private:
  static HWY_INLINE Words LoadWords(const uint16_t* from) {
    return hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(from));
  }

  int64_t head_dim_;
  const uint16_t* elements_[kBlockCells];
  const uint16_t* upcoming_[kBlockCells];  // the next block's, to prefetch
  uint64_t mask_ = 0;
};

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
  std::vector<RunningSoftmax> softmax(queries.count);
  std::fill_n(out, queries.count * head_dim, 0.0F);

  for (int64_t first_cell = 0; first_cell < std::ssize(cells); first_cell += kBlockCells) {
    const Block block(cells, first_cell, head_dim);
    const int64_t first_visible = limit.first_visible - first_cell * kPageTokens;
    const auto visible_to = [&](int32_t row) {
      return block.Visible(first_visible >= kBlockTokens ? first_visible : first_visible + row / limit.group);
    };
    block.WidenKeys(keys);
    block.WidenValues(values);
    for (int32_t first_row = 0; first_row < queries.count; first_row += kTileRows) {
      const int32_t rows = Min(kTileRows, queries.count - first_row);
      if (visible_to(first_row + rows - 1) == 0) continue;
      float* tile_out = out + first_row * head_dim;
      MultiplyTile<kTileRows>(rows, head_dim, kBlockTokens, {queries.values + first_row * head_dim, head_dim}, keys,
                              {weights, kBlockTokens}, /*add=*/false);
      for (int32_t row = 0; row < rows; ++row) {
        softmax[first_row + row].Absorb(weights + int64_t{row} * kBlockTokens, visible_to(first_row + row),
                                        std::span(tile_out + row * head_dim, head_dim));
      }
      MultiplyTile<kTileRows>(rows, kBlockTokens, head_dim, {weights, kBlockTokens}, values, {tile_out, head_dim},
                              /*add=*/true);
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
                              {queries.values + row * head_dim, head_dim}, keys,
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
