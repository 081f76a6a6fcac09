#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "worker/model/tensor_table.h"

namespace sfi {

// Where one of our tensors lies in a checkpoint's.
struct StoredPlace {
  std::string name;
  std::vector<int64_t> shape;  // of the whole stored tensor
  int64_t expert = 0;          // the index along the first of three dimensions
  int64_t first_row = 0;
  bool transposed = false;  // if it is stored in floats, the last two dimensions are swapped
};

struct NamedTensor : StoredPlace {
  WeightTensor* tensor = nullptr;
  bool is_gain = false;
  bool may_be_quantized = false;
  std::optional<StoredPlace> stacked;  // an expert's place if the checkpoint has one tensor for all of a layer's
};

// Gives every tensor that the model has its size in `weights`, and returns them for the caller to fill.
std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights);

}  // namespace sfi
