#pragma once

#include "kernels/cuda/radix_select.cuh"
#include "kernels/cuda/routing.h"

// How one warp chooses a token's experts from its logits.
namespace sfi::cuda {

// NaN is the best, so such a token still gets experts, and weights that keep it NaN. No key is 0.
__device__ inline uint32_t RouterKey(float logit) { return isnan(logit) ? UINT32_MAX : OrderedKey(logit); }

// The experts of the groups that are not kept get minus infinity.
__device__ inline const float* BiasedScores(const Routing& routing, const float* logits, float* scores) {
  static_assert(kMaxExpertGroups <= kWarpSize);
  const RouterRule& rule = routing.rule;
#pragma unroll 4
  for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize) {
    scores[expert] = Sigmoid(logits[expert]) + routing.bias[expert];
  }
  __syncwarp();
  if (rule.kept_groups == rule.groups) return scores;

  const int32_t size = routing.experts / rule.groups;
  const uint32_t own = Lane() < rule.groups ? RouterKey(GroupScore(scores + Lane() * size, size)) : 0;
  int32_t better = 0;
  for (int32_t group = 0; group < rule.groups; ++group) {
    const uint32_t other = __shfl_sync(kAllLanes, own, group);
    better += other > own || (other == own && group < Lane());
  }
  if (Lane() < rule.groups && better >= rule.kept_groups) {
    for (int32_t i = 0; i < size; ++i) scores[Lane() * size + i] = -INFINITY;
  }
  __syncwarp();
  return scores;
}

// Writes the choices without their rows, the best first. `scratch` has room for a float for each expert.
__device__ inline void ChooseExperts(const Routing& routing, const float* logits, float* scratch,
                                     ExpertChoice* choices) {
  const bool sigmoid = routing.rule.scoring == RouterScoring::kSigmoid;
  if (!sigmoid && routing.bias != nullptr) {
    for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize)
      scratch[expert] = logits[expert] + routing.bias[expert];
    __syncwarp();
    logits = scratch;
  }
  const float* scores = sigmoid ? BiasedScores(routing, logits, scratch) : logits;
  uint32_t last_key = UINT32_MAX;
  int32_t last_expert = -1;
  float largest = 0;
  float total = sigmoid ? kLeastSigmoidSum : 0;
  for (int32_t place = 0; place < routing.per_token; ++place) {
    uint32_t best_key = 0;
    int32_t best = 0;
#pragma unroll 4
    for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize) {
      const uint32_t key = RouterKey(scores[expert]);
      if (key > best_key && (key < last_key || (key == last_key && expert > last_expert))) {
        best_key = key;
        best = expert;
      }
    }
    last_key = __reduce_max_sync(kAllLanes, best_key);
    last_expert = __reduce_min_sync(kAllLanes, best_key == last_key ? best : INT32_MAX);
    if (place == 0) largest = FromOrderedKey(last_key);
    const float share = sigmoid ? Sigmoid(logits[last_expert]) : expf(FromOrderedKey(last_key) - largest);
    total += share;
    if (Lane() == place % kWarpSize) choices[place] = {last_expert, 0, share};
  }
  if (!routing.rule.normalise && sigmoid) {
    total = 1;
  } else if (!routing.rule.normalise) {
    total = 0;
    for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize)
      total += expf(logits[expert] - largest);
    total = WarpReduce(total, Add{});
  }
  for (int32_t place = Lane(); place < routing.per_token; place += kWarpSize) {
    choices[place].weight = choices[place].weight / total * routing.rule.scale;
  }
}

}  // namespace sfi::cuda
