#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "worker/model/model_weights.h"

namespace sfi {

inline constexpr char kLmHeadName[] = "lm_head.weight";

struct NamedTensor {
  std::string name;  // in a checkpoint
  std::vector<int64_t> shape;
  WeightTensor* tensor = nullptr;
};

// Gives every tensor that the architecture has its size in `weights`, and returns them for the caller to fill.
std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights);

}  // namespace sfi
