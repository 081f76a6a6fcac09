#include "kernels/cpu/vector_math.h"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/vector_math.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {
namespace {

// The vector at `index`, with `padding` past the end. So the last values get the same arithmetic as the others, and
// equal inputs give equal results.
HWY_INLINE Floats LoadPadded(std::span<const float> values, int64_t index, float padding) {
  if (index + kLanes <= std::ssize(values)) return hn::LoadU(kFloats, &values[index]);
  float tail[kLanes];
  std::fill_n(tail, kLanes, padding);
  std::ranges::copy(values.subspan(index), tail);
  return hn::LoadU(kFloats, tail);
}

HWY_INLINE void StoreClipped(Floats vector, std::span<float> values, int64_t index) {
  if (index + kLanes <= std::ssize(values)) return hn::StoreU(vector, kFloats, &values[index]);
  float tail[kLanes];
  hn::StoreU(vector, kFloats, tail);
  std::copy_n(tail, std::ssize(values) - index, &values[index]);
}

struct Normaliser {
  float largest;
  double sum;  // of e^(value - largest)
};

Normaliser NormaliserOf(std::span<const float> values) {
  Floats maxima = hn::Set(kFloats, -INFINITY);
  Floats poison = hn::Zero(kFloats);
  for (int64_t i = 0; i < std::ssize(values); i += kLanes) {
    const Floats vector = LoadPadded(values, i, values.front());
    maxima = hn::Max(maxima, vector);
    poison = hn::MulAdd(vector, hn::Zero(kFloats), poison);
  }
  Normaliser normaliser{LargestOf(maxima), SumOf(poison)};
  const Floats largest = hn::Set(kFloats, normaliser.largest);
  // A float sum that holds the largest term would drop the many small ones.
  constexpr int64_t kRun = 16 * kLanes;
  for (int64_t run = 0; run < std::ssize(values); run += kRun) {
    Floats sums = hn::Zero(kFloats);
    for (int64_t i = run; i < std::min(run + kRun, std::ssize(values)); i += kLanes) {
      sums = hn::Add(sums, ExpOfNonPositive(hn::Sub(LoadPadded(values, i, -INFINITY), largest)));
    }
    normaliser.sum += SumOf(sums);
  }
  return normaliser;
}

}  // namespace

float DotKernel(std::span<const float> values, const float* others) {
  Floats sums = hn::Zero(kFloats);
  for (int64_t i = 0; i < std::ssize(values); i += kLanes) {
    sums = hn::MulAdd(LoadPadded(values, i, 0), LoadPadded({others, values.size()}, i, 0), sums);
  }
  return SumOf(sums);
}

void RmsNormKernel(std::span<const float> in, const float* weights, float epsilon, float* out) {
  const Floats scale =
      hn::Set(kFloats, 1 / std::sqrt(DotKernel(in, in.data()) / static_cast<float>(in.size()) + epsilon));
  for (int64_t i = 0; i < std::ssize(in); i += kLanes) {
    const Floats normed = hn::Mul(LoadPadded(in, i, 0), scale);
    StoreClipped(hn::Mul(normed, LoadPadded({weights, in.size()}, i, 0)), {out, in.size()}, i);
  }
}

double LogSumExpKernel(std::span<const float> values) {
  const Normaliser normaliser = NormaliserOf(values);
  return normaliser.largest + std::log(normaliser.sum);
}

void AddRootOfSoftmaxKernel(std::span<const float> logits, float* sums) {
  const Normaliser normaliser = NormaliserOf(logits);
  const Floats largest = hn::Set(kFloats, normaliser.largest);
  const Floats scale = hn::Set(kFloats, static_cast<float>(1 / std::sqrt(normaliser.sum)));
  const std::span<float> out(sums, logits.size());
  for (int64_t i = 0; i < std::ssize(logits); i += kLanes) {
    const Floats exponent = hn::Mul(hn::Sub(LoadPadded(logits, i, -INFINITY), largest), hn::Set(kFloats, 0.5F));
    StoreClipped(hn::MulAdd(ExpOfNonPositive(exponent), scale, LoadPadded(out, i, 0)), out, i);
  }
}

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sfi {

HWY_EXPORT(DotKernel);
HWY_EXPORT(RmsNormKernel);
HWY_EXPORT(LogSumExpKernel);
HWY_EXPORT(AddRootOfSoftmaxKernel);

float Dot(std::span<const float> values, const float* others) {
  return HWY_DYNAMIC_DISPATCH(DotKernel)(values, others);
}

void RmsNorm(std::span<const float> in, const float* weights, float epsilon, float* out) {
  HWY_DYNAMIC_DISPATCH(RmsNormKernel)(in, weights, epsilon, out);
}

void AddScaled(std::span<const float> values, float factor, float* sums) {
  for (const float value : values) *sums++ += factor * value;
}

double LogSumExp(std::span<const float> values) { return HWY_DYNAMIC_DISPATCH(LogSumExpKernel)(values); }

void AddRootOfSoftmax(std::span<const float> logits, float* sums) {
  HWY_DYNAMIC_DISPATCH(AddRootOfSoftmaxKernel)(logits, sums);
}

}  // namespace sfi
#endif
