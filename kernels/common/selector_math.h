#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

// The Selector's formulas for one candidate. docs/algorithm.md gives the whole.
namespace sfi {

inline constexpr float kSelectorEpsilon = 1e-12F;
inline constexpr int32_t kNmsRadius = 16;

// The factor of the prior that follows from being candidate `index` of `count`. It is the same for all heads.
SFI_HOST_DEVICE inline float PositionPrior(int32_t index, int32_t count) {
  const auto span = static_cast<float>(Max(count - 1, 1));
  const float newness = static_cast<float>(index) / span;
  // From integers, since 1 - newness would lose its digits near the newest candidate.
  const float oldness = Max(static_cast<float>(Max(count - 1, 1) - index) / span, kSelectorEpsilon);
  return expf(0.28F * logf(oldness) - 0.397309F * powf(newness, 1.8F));
}

SFI_HOST_DEVICE inline float UnnormalisedPrior(float key_norm, float position_prior) {
  return position_prior / sqrtf(Max(key_norm, kSelectorEpsilon));
}

// Sums over one head's candidates of the unnormalised evidence f and prior r.
struct FusionSums {
  double f = 0, r = 0, ff = 0, fr = 0, rr = 0;
};

// The fused score is ln max(evidence_scale * f + prior_scale * r, epsilon), for unnormalised f and r.
struct Fusion {
  float evidence_scale;
  float prior_scale;

  SFI_HOST_DEVICE float Score(float evidence, float prior) const {
    return logf(fmaxf(evidence_scale * evidence + prior_scale * prior, kSelectorEpsilon));
  }
};

SFI_HOST_DEVICE inline Fusion Fuse(const FusionSums& sums, float prior_clip) {
  const double ff = sums.ff / (sums.f * sums.f);
  const double fr = sums.fr / (sums.f * sums.r);
  const double rr = sums.rr / (sums.r * sums.r);
  const double weight = Min(Max((ff - fr) / Max(ff - 2 * fr + rr, double{kSelectorEpsilon}), 0.0), double{prior_clip});
  return {static_cast<float>((1 - weight) / sums.f), static_cast<float>(weight / sums.r)};
}

// A packed token keeps its score in a byte, in steps down from zero.
inline constexpr float kScoreCodeStep = 0.125F;

SFI_HOST_DEVICE inline uint8_t ScoreCode(float score) {
  return static_cast<uint8_t>(rintf(fmaxf(fminf(-score / kScoreCodeStep, UINT8_MAX), 0)));  // NaN is the lowest
}

// The least that such a token scores in the next selection. `memory` is above zero.
SFI_HOST_DEVICE inline float RememberedScore(uint8_t code, float memory) {
  return logf(memory) - static_cast<float>(code) * kScoreCodeStep;
}

}  // namespace sfi
