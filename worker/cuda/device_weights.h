#pragma once

#include <vector>

#include "kernels/cuda/weight_matrix.h"
#include "worker/cuda/resources.h"
#include "worker/model/model_weights.h"

namespace sfi::cuda {

// A vector that the architecture lacks is null.
struct DeviceLayer {
  const Bf16* attention_gain;
  WeightMatrix qkv;  // query, key and value rows, one below the other
  const Bf16* qkv_bias;
  const Bf16* query_gain;
  const Bf16* key_gain;
  WeightMatrix output;
  const Bf16* mlp_gain;
  WeightMatrix router{};  // only for a mixture. The next two are then its first expert's, which the others' follow.
  WeightMatrix gate_up{};
  WeightMatrix down{};

  bool has_experts() const { return router.outputs > 0; }
};

// In memory that a DeviceArena owns.
struct DeviceWeights {
  WeightMatrix embedding;
  const float* inverse_frequencies;
  std::vector<DeviceLayer> layers;
  const Bf16* final_gain;
  WeightMatrix lm_head;
};

// If `memory` is exhausted the result is of no use.
DeviceWeights UploadWeights(const ModelConfig& config, const ModelWeights& weights, DeviceArena& memory,
                            const LoadProgressCallback& on_progress);

}  // namespace sfi::cuda
