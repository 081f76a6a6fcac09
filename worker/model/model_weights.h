#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/model_config.h"
#include "worker/model/weight_tensor.h"

namespace sfi {

// Matrices are [outputs, inputs]. tensor_table.h has each tensor's name and shape.
struct MlpWeights {
  WeightTensor gate, up, down;
  WeightTensor gate_up, gate_up_bias, down_bias;  // with Activation::kClamped, which has no gate and up apart
};

// A checkpoint has either the two interleaved projections, or the six that they hold.
struct DeltaWeights {
  WeightTensor query, key, value, z, b, a, interleaved_qkvz, interleaved_ba;
  WeightTensor query_taps, key_taps, value_taps, log_rates, decay_biases, norm, output;
};

struct LayerWeights {
  WeightTensor attention_norm, query, key, value, query_bias, key_bias, value_bias, query_norm, key_norm, output;
  WeightTensor output_bias, sinks;
  DeltaWeights delta;
  WeightTensor mixer_output_norm, mlp_input_norm, mlp_output_norm;  // sandwich norms, in place of mlp_norm
  WeightTensor mlp_norm, router, router_bias, shared_gate;
  WeightTensor linear_router, linear_router_bias;  // gpt-oss's, in place of those two
  WeightTensor scalar;
  // See LayerSpec::norms_each_branch.
  WeightTensor shared_output_norm, routed_input_norm, routed_output_norm, router_norm, normed_router, expert_scales;
  std::vector<MlpWeights> mlps;  // the layer's one MLP, or its experts
  MlpWeights shared_expert;
};

// Every tensor of a model, with shapes checked against its config. Nothing is read until an executor copies it.
struct ModelWeights {
  WeightTensor embedding;
  std::vector<LayerWeights> layers;
  WeightTensor final_norm;
  WeightTensor lm_head;                 // no elements if the embeddings are tied
  std::shared_ptr<const void> mapping;  // keeps the files mapped

  // Over all tensors, empty ones included.
  int64_t Sum(const std::function<int64_t(const WeightTensor&)>& measure) const;
  int64_t NumElements() const { return Sum(&WeightTensor::size); }
};

absl::StatusOr<ModelWeights> OpenCheckpoint(const std::filesystem::path& directory, const ModelConfig& config);

// For `--load-format dummy`, and to size a model from its config. The values are the same on every run and device, and
// quantised where a checkpoint's would be.
ModelWeights RandomWeights(const ModelConfig& config);

// Called by an executor as it copies weights.
using LoadProgressCallback = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

}  // namespace sfi
