// How the attention kernel reads the pool. Compiled once for every instruction set.
#if defined(SFI_KERNELS_CPU_KV_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SFI_KERNELS_CPU_KV_BLOCK_INL_H
#undef SFI_KERNELS_CPU_KV_BLOCK_INL_H
#else
#define SFI_KERNELS_CPU_KV_BLOCK_INL_H
#endif

#include <bit>
#include <span>

#include "kernels/cpu/attention_kernel.h"
#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {

inline constexpr int64_t kBlockCells = kBlockTokens / kPageTokens;

HWY_INLINE void Transpose([[maybe_unused]] Words (&square)[kLanes]) {
#if HWY_TARGET == HWY_AVX2
  // Crossing between a vector's halves is slow here, so it is done once, and the rest within halves.
  SFI_UNROLL for (int64_t i = 0; i < 4; ++i) {
    const Words lower = hn::ConcatLowerLower(kWords, square[i + 4], square[i]);
    square[i + 4] = hn::ConcatUpperUpper(kWords, square[i + 4], square[i]);
    square[i] = lower;
  }
  SFI_UNROLL for (int64_t round = 0; round < 4; ++round) {
    Words* four = square + round % 2 * 4;
    const Words old[4] = {four[0], four[1], four[2], four[3]};
    SFI_UNROLL for (int64_t i = 0; i < 2; ++i) {
      four[2 * i] = hn::InterleaveLower(kWords, old[i], old[i + 2]);
      four[2 * i + 1] = hn::InterleaveUpper(kWords, old[i], old[i + 2]);
    }
  }
#elif HWY_TARGET != HWY_SCALAR
  // Each round rotates the bits of an element's index by one.
  constexpr int32_t kRounds = std::countr_zero(uint64_t{kLanes});
  SFI_UNROLL for (int32_t round = 0; round < kRounds; ++round) {
    Words next[kLanes];
    SFI_UNROLL for (int64_t i = 0; i < kLanes / 2; ++i) {
      next[i] = hn::ConcatEven(kWords, square[2 * i + 1], square[2 * i]);
      next[i + kLanes / 2] = hn::ConcatOdd(kWords, square[2 * i + 1], square[2 * i]);
    }
    SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) square[i] = next[i];
  }
#endif
}

// kBlockTokens tokens of a list of cells. A short block repeats its last cell, with nothing visible. Reading a block
// prefetches the next one bit by bit, so that the memory works while the arithmetic does.
class Block {
 public:
  Block(std::span<const MaskedCell> cells, int64_t first, int64_t head_dim) : head_dim_(head_dim) {
    const int64_t last = std::ssize(cells) - 1;
    for (int64_t i = 0; i < kBlockCells; ++i) {
      keys_[i] = cells[Min(first + i, last)].elements;
      upcoming_[i] = cells[Min(first + i + kBlockCells, last)].elements;
      if (first + i <= last) mask_ |= uint64_t{cells[first + i].mask} << static_cast<uint64_t>(i * kPageTokens);
      for (int64_t j = 0; j < kPageTokens; ++j) values_[i * kPageTokens + j] = keys_[i] + (kPageTokens + j) * head_dim;
    }
    // A weight of zero would not cancel a stale NaN.
    static constexpr uint16_t kZeros[kMaxHeadDim] = {};
    for (uint64_t hidden = ~mask_; hidden != 0; hidden &= hidden - 1) values_[std::countr_zero(hidden)] = kZeros;
  }

  // Which of the first `count` tokens are visible.
  uint64_t Visible(int64_t count) const {
    return count >= kBlockTokens ? mask_ : mask_ & ((uint64_t{1} << static_cast<uint64_t>(Max<int64_t>(count, 0))) - 1);
  }

  // pairs[i] gets dimensions dim + 2i and dim + 2i + 1 of the kLanes keys from `token` on.
  HWY_INLINE void LoadKeys(uint64_t token, int64_t dim, Words (&pairs)[kLanes]) const {
    const uint16_t* from = keys_[token / kPageTokens] + token % kPageTokens * head_dim_ + dim;
    const uint64_t elements_read = token * head_dim_ + dim * kLanes;
    SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i, from += head_dim_) {
      pairs[i] = hn::LoadU(kWords, reinterpret_cast<const uint32_t*>(from));
      if (i * 2 * kLanes % kLineElements == 0) Prefetch(elements_read + i * 2 * kLanes);
    }
    Transpose(pairs);
  }

  // The values as a matrix [kBlockTokens][head_dim], with zeros for hidden tokens.
  HWY_INLINE Floats Load(int64_t token, int64_t dim) const {
    return LowHalves(hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<uint16_t, WordTag>(), values_[token] + dim)));
  }

  // For a reader that takes `width` dimensions of every token's value in turn, and has reached `token` and `dim`.
  HWY_INLINE void PrefetchValues(int64_t token, int64_t dim, int64_t width) const {
    for (int64_t i = 0; i < width; i += kLineElements) Prefetch((head_dim_ + dim) * kBlockTokens + token * width + i);
  }

  // keys: [head_dim][kBlockTokens]
  void WidenKeys(float* HWY_RESTRICT keys) const {
    for (int64_t token = 0; token < kBlockTokens; token += kLanes) {
      for (int64_t dim = 0; dim < head_dim_; dim += 2 * kLanes) {
        Words pairs[kLanes];
        LoadKeys(token, dim, pairs);
        SFI_UNROLL for (int64_t i = 0; i < kLanes; ++i) {
          hn::Store(LowHalves(pairs[i]), kFloats, keys + (dim + 2 * i) * kBlockTokens + token);
          hn::Store(HighHalves(pairs[i]), kFloats, keys + (dim + 2 * i + 1) * kBlockTokens + token);
        }
      }
    }
  }

  // values: [kBlockTokens][head_dim]
  void WidenValues(float* HWY_RESTRICT values) const {
    for (int64_t token = 0; token < kBlockTokens; ++token, values += head_dim_) {
      PrefetchValues(token, 0, head_dim_);
      for (int64_t dim = 0; dim < head_dim_; dim += kLanes) hn::Store(Load(token, dim), kFloats, values + dim);
    }
  }

 private:
  static constexpr int64_t kLineElements = 64 / sizeof(uint16_t);

  // The next block's cache lines go in turn from each of its cells, since memory serves several streams faster.
  HWY_INLINE void Prefetch(uint64_t elements_read) const {
    const uint64_t line = elements_read / kLineElements;
    __builtin_prefetch(upcoming_[line % kBlockCells] + line / kBlockCells * kLineElements);
  }

  int64_t head_dim_;
  const uint16_t* keys_[kBlockCells];
  const uint16_t* values_[kBlockTokens];
  const uint16_t* upcoming_[kBlockCells];
  uint64_t mask_ = 0;
};

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
