// What the SIMD kernels share. Highway compiles each of them, and this with it, once for every instruction set.
#if defined(SFI_KERNELS_CPU_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SFI_KERNELS_CPU_SIMD_INL_H
#undef SFI_KERNELS_CPU_SIMD_INL_H
#else
#define SFI_KERNELS_CPU_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include <cstdint>

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define SFI_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using FloatTag = hn::ScalableTag<float>;
using WordTag = hn::RebindToUnsigned<FloatTag>;
using Floats = hn::Vec<FloatTag>;
using Words = hn::Vec<WordTag>;  // a word holds two bf16 values

inline constexpr FloatTag kFloats;
inline constexpr WordTag kWords;
inline constexpr int64_t kLanes = hn::MaxLanes(kFloats);
inline constexpr bool kHas32Registers = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64;

HWY_INLINE Floats LowHalves(Words words) { return hn::BitCast(kFloats, hn::ShiftLeft<16>(words)); }
HWY_INLINE Floats HighHalves(Words words) { return hn::BitCast(kFloats, hn::And(words, hn::Set(kWords, 0xFFFF0000U))); }

// e^x for x <= 0, to a few units in the last place. NaN stays NaN. Results below 1e-26 become zero: no sum can tell,
// and their products would be subnormal, which is slow.
HWY_INLINE Floats ExpOfNonPositive(Floats x) {
  const Floats log2_e = hn::Set(kFloats, 1.44269504F);
  // Adding this rounds to a whole number n, and leaves the biased exponent of 2^n in the low bits.
  const Floats rounder = hn::Set(kFloats, 0x1.8p23F + 127);
  const Floats rounded = hn::MulAdd(x, log2_e, rounder);
  const Floats fraction = hn::MulSub(x, log2_e, hn::Sub(rounded, rounder));
  // A least-squares fit of 2^fraction on [-0.5, 0.5].
  Floats power = hn::MulAdd(hn::Set(kFloats, 0.00132186773F), fraction, hn::Set(kFloats, 0.00967170722F));
  power = hn::MulAdd(power, fraction, hn::Set(kFloats, 0.0555089306F));
  power = hn::MulAdd(power, fraction, hn::Set(kFloats, 0.240222379F));
  power = hn::MulAdd(power, fraction, hn::Set(kFloats, 0.693146856F));
  power = hn::MulAdd(power, fraction, hn::Set(kFloats, 1.0F));
  const Floats whole_power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(kWords, rounded)));
  return hn::IfThenZeroElse(hn::Lt(x, hn::Set(kFloats, -60.0F)), hn::Mul(power, whole_power));
}

HWY_INLINE float SumOf(Floats values) { return hn::GetLane(hn::SumOfLanes(kFloats, values)); }
HWY_INLINE float LargestOf(Floats values) { return hn::GetLane(hn::MaxOfLanes(kFloats, values)); }

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
