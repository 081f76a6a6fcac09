// How the attention kernel reads the pool. Compiled once for every instruction set.
#if defined(SFI_KERNELS_CPU_KV_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SFI_KERNELS_CPU_KV_BLOCK_INL_H
#undef SFI_KERNELS_CPU_KV_BLOCK_INL_H
#else
#define SFI_KERNELS_CPU_KV_BLOCK_INL_H
#endif

#include <bit>
#include <cmath>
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

// DecodeFp8 times a power of two, which is exact in bf16.
HWY_INLINE void ExpandFp8(const Fp8* codes, int64_t count, int32_t exponent, uint16_t* out) {
  const hn::RebindToSigned<FloatTag> ints;
  const hn::Rebind<uint16_t, FloatTag> halves;
  const Floats scale = hn::Set(kFloats, PowerOfTwo(exponent));
  const Floats least_normal = hn::Set(kFloats, 0x1p-6F);
  for (int64_t i = 0; i < count; i += kLanes) {
    const Words code = hn::PromoteTo(kWords, hn::LoadU(hn::Rebind<Fp8, FloatTag>(), codes + i));
    const Words bits = hn::ShiftLeft<20>(hn::And(code, hn::Set(kWords, 0x7FU)));
    const Floats if_normal = hn::BitCast(kFloats, hn::Add(bits, hn::Set(kWords, 120U << 23U)));
    // A subnormal code read as a normal one is halfway between its value and the least normal.
    Floats magnitude = hn::Min(if_normal, hn::MulSub(if_normal, hn::Set(kFloats, 2.0F), least_normal));
    magnitude = hn::IfThenElse(hn::Gt(magnitude, hn::Set(kFloats, 448.0F)), hn::Set(kFloats, NAN), magnitude);
    const Floats value = hn::CopySignToAbs(hn::Mul(magnitude, scale), hn::BitCast(kFloats, hn::ShiftLeft<24>(code)));
    hn::StoreU(hn::DemoteTo(halves, hn::BitCast(ints, hn::ShiftRight<16>(hn::BitCast(kWords, value)))), halves,
               out + i);
  }
}

// kBlockTokens tokens of a list of cells. A short block repeats its last cell, with nothing visible. Reading a block
// prefetches the next one bit by bit, so that the memory works while the arithmetic does.
class Block {
 public:
  Block(std::span<const MaskedCell> cells, int64_t first, int64_t head_dim)
      : head_dim_(head_dim), element_bytes_(cells[first].scales == nullptr ? sizeof(uint16_t) : sizeof(Fp8)) {
    const int64_t last = std::ssize(cells) - 1;
    for (int64_t i = 0; i < kBlockCells; ++i) {
      keys_[i] = AsBf16(cells[Min(first + i, last)], expanded_[i]);
      upcoming_[i] = static_cast<const char*>(cells[Min(first + i + kBlockCells, last)].elements);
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

  const uint16_t* AsBf16(const MaskedCell& cell, uint16_t* room) const {
    if (cell.scales == nullptr) return static_cast<const uint16_t*>(cell.elements);
    const auto* codes = static_cast<const Fp8*>(cell.elements);
    for (int64_t token = 0; token < kPageTokens; ++token) {
      const int64_t key = token * head_dim_;
      const int64_t value = key + kPageTokens * head_dim_;
      ExpandFp8(codes + key, head_dim_, cell.scales[token].key_exponent, room + key);
      ExpandFp8(codes + value, head_dim_, cell.scales[token].value_exponent, room + value);
    }
    return room;
  }

  // The next block's cache lines go in turn from each of its cells, since memory serves several streams faster.
  HWY_INLINE void Prefetch(uint64_t elements_read) const {
    const uint64_t line = elements_read / kLineElements;
    __builtin_prefetch(upcoming_[line % kBlockCells] + line / kBlockCells * kLineElements * element_bytes_);
  }

  int64_t head_dim_;
  uint64_t element_bytes_;
  const uint16_t* keys_[kBlockCells];
  const uint16_t* values_[kBlockTokens];
  const char* upcoming_[kBlockCells];
  uint64_t mask_ = 0;
  alignas(64) uint16_t expanded_[kBlockCells][2 * kPageTokens * kMaxHeadDim];  // unused for a bf16 pool
};

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
