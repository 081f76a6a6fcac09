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

// Writes the experts of the best scores to `choices`, in their order. Lane l writes places l, l + 32 and so on.
__device__ inline void RankExperts(const Routing& routing, const float* scores, ExpertChoice* choices) {
  constexpr int kHeld = 8;  // in a lane's registers, which is all of them in most models
  uint32_t keys[kHeld];
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int32_t expert = i * kWarpSize + Lane();
    keys[i] = expert < routing.experts ? RouterKey(scores[expert]) : 0;
  }
  uint32_t last_key = UINT32_MAX;
  int32_t last_expert = -1;
#pragma unroll 1
  for (int32_t place = 0; place < routing.per_token; ++place) {
    uint32_t best_key = 0;
#pragma unroll
    for (const uint32_t key : keys) best_key = Max(best_key, key);
    int32_t best = 0;
#pragma unroll
    for (int i = kHeld - 1; i >= 0; --i) best = keys[i] == best_key ? i * kWarpSize + Lane() : best;
#pragma unroll 1
    for (int32_t expert = kHeld * kWarpSize + Lane(); expert < routing.experts; expert += kWarpSize) {
      const uint32_t key = RouterKey(scores[expert]);
      if (key > best_key && (key < last_key || (key == last_key && expert > last_expert))) {
        best_key = key;
        best = expert;
      }
    }
    last_key = __reduce_max_sync(kAllLanes, best_key);
    last_expert = __reduce_min_sync(kAllLanes, best_key == last_key ? best : INT32_MAX);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys[i] = last_expert - Lane() == i * kWarpSize ? 0 : keys[i];
    if (Lane() == place % kWarpSize) choices[place].expert = last_expert;
  }
}

// Writes the choices without their rows, the best first. `scratch` has room for a float for each expert.
__device__ inline void ChooseExperts(const Routing& routing, const float* logits, float* scratch,
                                     ExpertChoice* choices) {
  const float shared_logit = routing.shared == SharedChoice::kGated ? logits[routing.experts] : INFINITY;
  const bool sigmoid = routing.rule.scoring == RouterScoring::kSigmoid;
  if (!sigmoid && routing.bias != nullptr) {
#pragma unroll 1
    for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize)
      scratch[expert] = logits[expert] + routing.bias[expert];
    __syncwarp();
    logits = scratch;
  }
  RankExperts(routing, sigmoid ? BiasedScores(routing, logits, scratch) : logits, choices);
  __syncwarp();
  const float largest = logits[choices[0].expert];
  float total = 0;
#pragma unroll 1
  for (int32_t place = Lane(); place < routing.per_token; place += kWarpSize) {
    const float logit = logits[choices[place].expert];
    total += choices[place].weight = sigmoid ? Sigmoid(logit) : expf(logit - largest);
  }
  if (!routing.rule.normalise && !sigmoid) {
    total = 0;
#pragma unroll 1
    for (int32_t expert = Lane(); expert < routing.experts; expert += kWarpSize)
      total += expf(logits[expert] - largest);
  }
  total = WarpReduce(total, Add{});
  if (sigmoid) total = routing.rule.normalise ? total + kLeastSigmoidSum : 1;
#pragma unroll 1
  for (int32_t place = Lane(); place < routing.per_token; place += kWarpSize) {
    choices[place].weight = choices[place].weight / total * routing.rule.scale;
  }
  if (routing.shared != SharedChoice::kNone && Lane() == 0) {
    choices[routing.per_token] = {routing.experts, 0, Sigmoid(shared_logit)};
  }
}

}  // namespace sfi::cuda
