#pragma once

#include <cstdint>

#include "kernels/common/trigger.h"

// Selections whose size differs by layer. docs/algorithm.md gives the rules.
namespace sfi {

// A KV head's drift is the share of attention that a new selection holds and the outgoing one did not, as a running
// mean over a request's slow steps. It starts from a guess: a layer without rotary embedding finds tokens by their
// content alone, so its attention moves the most.
SFI_HOST_DEVICE constexpr float FirstDrift(bool layer_rotates) { return layer_rotates ? 0.03F : 0.2F; }

SFI_HOST_DEVICE constexpr float NextDrift(float drift, float new_coverage, float outgoing_coverage) {
  constexpr float kWeightOfLatest = 0.25F;
  const float gain = new_coverage - outgoing_coverage;
  return drift + kWeightOfLatest * ((gain > 0 ? Min(gain, 1.0F) : 0) - drift);  // NaN counts as no gain
}

// PyramidKV's: sizes fall in equal steps, and the last layer has a twentieth of the mean.
SFI_HOST_DEVICE constexpr int32_t PyramidSize(int32_t mean, int32_t layer, int32_t num_layers) {
  if (num_layers == 1) return mean;
  const int32_t last = mean / 20;
  return last + static_cast<int32_t>(int64_t{2} * (mean - last) * (num_layers - 1 - layer) / (num_layers - 1));
}

// Every layer gets an eighth of the mean. The rest goes by drift_of(layer), and what a capped layer cannot take goes to
// the others.
template <typename DriftOf>
SFI_HOST_DEVICE int32_t AdaptiveSize(const Policy& policy, int32_t layer, int32_t num_layers, DriftOf drift_of) {
  constexpr float kLeastDrift = 1e-3F;
  const auto weight_of = [&](int32_t index) { return Max(drift_of(index), kLeastDrift); };
  const int32_t least = policy.selected / 8;
  const auto room = static_cast<float>(policy.MostSelectedInALayer() - least);
  const float spare = static_cast<float>(policy.selected - least) * static_cast<float>(num_layers);
  float scale = 0;
  for (int32_t capped_before = -1;;) {
    int32_t capped = 0;
    float weights = 0;
    for (int32_t index = 0; index < num_layers; ++index) {
      const float weight = weight_of(index);
      capped += weight * scale >= room ? 1 : 0;
      weights += weight * scale >= room ? 0 : weight;
    }
    if (capped <= capped_before || capped == num_layers) break;
    capped_before = capped;
    scale = (spare - static_cast<float>(capped) * room) / weights;
  }
  const auto share = static_cast<int32_t>(Min(weight_of(layer) * scale + 0.5F, room));
  return Min(least + Max(share, 0), policy.MostSelectedInALayer());
}

// The even policy by which one layer selects.
template <typename DriftOf>
SFI_HOST_DEVICE Policy PolicyOfLayer(const Policy& policy, int32_t layer, int32_t num_layers, DriftOf drift_of) {
  Policy own = policy;
  own.allocation = Allocation::kEven;
  if (policy.allocation == Allocation::kPyramid) own.selected = PyramidSize(policy.selected, layer, num_layers);
  if (policy.allocation == Allocation::kAdaptive) own.selected = AdaptiveSize(policy, layer, num_layers, drift_of);
  return own;
}

}  // namespace sfi
