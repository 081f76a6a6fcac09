#pragma once

#include <vector>

#include "kernels/cuda/routing.h"
#include "kernels/cuda/weight_matrix.h"
#include "worker/cuda/resources.h"
#include "worker/model/joined_layer.h"

namespace sfi::cuda {

struct DeviceMlp {
  WeightMatrix gate_up{};
  WeightMatrix down{};
  const Bf16* gate_up_bias = nullptr;
  const Bf16* down_bias = nullptr;

  bool exists() const { return down.outputs > 0; }
};

// An empty vector is null.
struct DeviceLayer : JoinedLayer<const Bf16*, const float*, WeightMatrix> {
  DeviceMlp dense{};    // what all tokens go through: the layer's one MLP, or its shared expert
  DeviceMlp experts{};  // the first expert's matrices; the other experts' follow them in memory
  SharedChoice shared_choice = SharedChoice::kNone;  // any other leaves `dense` and `shared_gate` empty
};

// In memory that a DeviceArena owns.
struct DeviceWeights {
  WeightMatrix embedding;
  const float* inverse_frequencies;
  const float* local_frequencies;  // null without a local rotary embedding
  std::vector<DeviceLayer> layers;
  const Bf16* final_norm;
  WeightMatrix lm_head;
};

// If `memory` is exhausted the result is of no use.
DeviceWeights UploadWeights(const ModelConfig& config, const ModelWeights& weights, DeviceArena& memory,
                            const LoadProgressCallback& on_progress);

}  // namespace sfi::cuda
