#pragma once

#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/common/layer_budget.h"

namespace sfi {

// One request's selections, layer by layer. Every array is by KV index.
class LayerBudgets {
 public:
  // Sizes a selection at `length`, in place of the current one. Without one, drifts start from `first_drifts`.
  void Allocate(const Policy& policy, int32_t length, bool replaces, std::span<const float> first_drifts,
                int32_t num_kv_heads) {
    const auto num_layers = static_cast<int32_t>(first_drifts.size());
    layers_.resize(num_layers);
    for (int32_t index = 0; !replaces && index < num_layers; ++index) {
      layers_[index].drifts.assign(num_kv_heads, first_drifts[index]);
    }
    const auto drift_of = [&](int32_t index) {
      const std::vector<float>& drifts = layers_[index].drifts;
      return std::reduce(drifts.begin(), drifts.end()) / static_cast<float>(num_kv_heads);
    };
    for (int32_t index = 0; index < num_layers; ++index) {
      Layer& layer = layers_[index];
      layer.policy = PolicyOfLayer(policy, index, num_layers, drift_of);
      layer.outgoing = layer.packed;
      layer.packed = PackedSize::Of(layer.policy, length);
    }
  }

  struct Layer {
    Policy policy;
    PackedSize packed;
    PackedSize outgoing;
    std::vector<float> drifts;  // by KV head
  };
  Layer& operator[](int32_t index) { return layers_[index]; }
  const Layer& operator[](int32_t index) const { return layers_[index]; }

 private:
  std::vector<Layer> layers_;
};

}  // namespace sfi
