#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "worker/cpu/cpu_weights.h"
#include "worker/cpu/mlp.h"
#include "worker/model/model_config.h"

namespace sfi {

// A layer's routed experts. Tokens are grouped by expert, so a step reads each expert in use once, and no other.
// A token's result does not depend on the other tokens.
class Mixture {
 public:
  Mixture(const ExpertConfig& config, MatMul& matmul)
      : config_(config), matmul_(matmul), activator_(matmul), groups_(config.count) {}

  // `in` and `sums` are [tokens][hidden size]. Route chooses the experts, and Run adds their results to `sums`.
  void Route(const CpuLayerWeights& layer, const float* in, int32_t tokens);
  void Run(const CpuLayerWeights& layer, const float* in, float* sums);

 private:
  struct Assignment {
    int64_t token;
    float weight;
  };

  void RouteToken(int64_t token, std::span<float> logits, std::span<const float> bias);
  std::span<const float> BiasedScores(std::span<const float> logits, std::span<const float> bias);
  // The indices of the `count` highest scores, the best first. They are the start of `ranking_`.
  std::span<const int32_t> Best(std::span<const float> scores, int32_t count);
  void RunExpert(const CpuMlpWeights& expert, std::span<const Assignment> group, const float* in, float* sums);

  const ExpertConfig& config_;
  MatMul& matmul_;
  MlpActivator activator_;
  std::vector<std::vector<Assignment>> groups_;  // by expert
  std::vector<int32_t> ranking_;
  std::vector<float> router_logits_, scores_, group_scores_, rows_;
};

}  // namespace sfi
