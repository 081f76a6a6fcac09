#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

// How a mixture's router turns a token's logits into its experts and their weights.
namespace sfi {

inline constexpr int32_t kMaxExpertGroups = 32;

enum class RouterScoring : uint8_t {
  kSoftmax,  // experts are ranked by their logits, and weighted by the softmax of those, both after any bias
  kSigmoid,  // they are weighted by the sigmoid of their logits, and ranked by that plus a bias
};

struct RouterRule {
  RouterScoring scoring = RouterScoring::kSoftmax;
  bool normalise = false;  // the chosen experts' weights are divided by their sum
  float scale = 1;         // multiplies the weights after that
  // Only for kSigmoid. The experts lie in equal groups, each as good as the sum of its two best, and a token chooses
  // within the best `kept_groups`.
  int32_t groups = 1;
  int32_t kept_groups = 1;
};

SFI_HOST_DEVICE inline float Sigmoid(float logit) { return 1.0F / (1.0F + expf(-logit)); }

// Added to a sum of sigmoids before it divides, as in transformers, since all of them can be zero.
inline constexpr float kLeastSigmoidSum = 1e-20F;

// The sum of the two highest of `count` scores, of which there are at least two.
SFI_HOST_DEVICE inline float GroupScore(const float* scores, int32_t count) {
  float best = -INFINITY;
  float second = -INFINITY;
  for (int32_t i = 0; i < count; ++i) {
    second = fmaxf(second, fminf(best, scores[i]));
    best = fmaxf(best, scores[i]);
  }
  return best + second;
}

}  // namespace sfi
