#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/model/model_weights.h"

namespace sfi {

inline constexpr char kLmHeadName[] = "lm_head.weight";
inline constexpr char kScalesSuffix[] = "_scale_inv";  // after an FP8 tensor's name

// Where an expert's matrix lies if the checkpoint has one tensor for all the layer's experts.
struct FusedPlace {
  std::string name;
  std::vector<int64_t> shape;  // [experts, rows, columns]
  int64_t expert = 0;
  int64_t first_row = 0;
};

struct NamedTensor {
  std::string name;  // in a checkpoint
  std::vector<int64_t> shape;
  WeightTensor* tensor = nullptr;
  bool may_be_fp8 = false;  // the projections of attention, MLPs and experts
  std::optional<FusedPlace> fused;
};

// Gives every tensor that the architecture has its size in `weights`, and returns them for the caller to fill.
std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights);

}  // namespace sfi
