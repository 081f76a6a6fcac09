#include "worker/cpu/mixture.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/cpu/vector_math.h"

namespace sfi {

void Mixture::Route(const CpuLayerWeights& layer, const float* in, int32_t tokens) {
  const int64_t count = config_.count;
  router_logits_.resize(tokens * count);
  matmul_.Run(layer.router, in, tokens, MatMul::Mode::kAssign, router_logits_.data());
  for (std::vector<Assignment>& group : groups_) group.clear();
  for (int64_t token = 0; token < tokens; ++token)
    RouteToken(token, std::span(router_logits_).subspan(token * count, count), layer.router_bias);
  for (size_t expert = 0; expert < layer.expert_scales.size(); ++expert) {
    for (Assignment& assignment : groups_[expert]) assignment.weight *= layer.expert_scales[expert];
  }
}

void Mixture::Run(const CpuLayerWeights& layer, const float* in, float* sums) {
  for (int32_t expert = 0; expert < config_.count; ++expert) {
    if (!groups_[expert].empty()) RunExpert(layer.mlps[expert], groups_[expert], in, sums);
  }
}

void Mixture::RouteToken(int64_t token, std::span<float> logits, std::span<const float> bias) {
  const RouterRule& rule = config_.router;
  const bool sigmoid = rule.scoring == RouterScoring::kSigmoid;
  if (!sigmoid) AddScaled(bias, 1, logits.data());
  const std::span<const int32_t> chosen =
      Best(sigmoid ? BiasedScores(logits, bias) : std::span<const float>(logits), config_.per_token);
  const auto share = [logits, sigmoid, largest = logits[chosen.front()]](int32_t expert) {
    return sigmoid ? Sigmoid(logits[expert]) : std::exp(logits[expert] - largest);
  };
  float total = !sigmoid ? 0 : rule.normalise ? kLeastSigmoidSum : 1;
  if (rule.normalise || !sigmoid) {
    for (const int32_t expert : rule.normalise ? chosen : std::span<const int32_t>(ranking_)) total += share(expert);
  }
  for (const int32_t expert : chosen) groups_[expert].push_back({token, share(expert) / total * rule.scale});
}

// The experts of the groups that are not kept get minus infinity.
std::span<const float> Mixture::BiasedScores(std::span<const float> logits, std::span<const float> bias) {
  const RouterRule& rule = config_.router;
  scores_.resize(logits.size());
  std::ranges::transform(logits, bias, scores_.begin(), [](float logit, float add) { return Sigmoid(logit) + add; });
  if (rule.kept_groups == rule.groups) return scores_;

  const int32_t size = config_.count / rule.groups;
  group_scores_.resize(rule.groups);
  for (int32_t group = 0; group < rule.groups; ++group) group_scores_[group] = GroupScore(&scores_[group * size], size);
  for (const int32_t group : Best(group_scores_, rule.groups).subspan(rule.kept_groups)) {
    std::fill_n(&scores_[group * size], size, -INFINITY);
  }
  return scores_;
}

// Ties go to the lower index. NaN is the best, so such a token still gets experts, and weights that keep it NaN.
std::span<const int32_t> Mixture::Best(std::span<const float> scores, int32_t count) {
  ranking_.resize(scores.size());
  std::iota(ranking_.begin(), ranking_.end(), 0);
  std::ranges::partial_sort(ranking_, ranking_.begin() + count, {}, [scores](int32_t index) {
    return std::pair(std::isnan(scores[index]) ? -INFINITY : -scores[index], index);
  });
  return std::span(ranking_).first(count);
}

void Mixture::RunExpert(const CpuMlpWeights& expert, std::span<const Assignment> group, const float* in, float* sums) {
  const int64_t hidden = expert.down.outputs();
  const auto rows = static_cast<int32_t>(group.size());
  rows_.resize(rows * hidden);
  for (int32_t row = 0; row < rows; ++row) std::copy_n(in + group[row].token * hidden, hidden, &rows_[row * hidden]);
  matmul_.Run(expert.down, activator_.Run(expert, rows_.data(), rows).data(), rows, MatMul::Mode::kAssign,
              rows_.data());
  for (int32_t row = 0; row < rows; ++row) {
    AddScaled(expert.down_bias, 1, &rows_[row * hidden]);
    AddScaled(std::span(rows_).subspan(row * hidden, hidden), group[row].weight, sums + group[row].token * hidden);
  }
}

}  // namespace sfi
