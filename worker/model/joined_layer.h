#pragma once

#include <vector>

#include "worker/model/model_weights.h"

namespace sfi {

// Tensors that an executor holds as one, each below the one before.
using TensorParts = std::vector<WeightTensor>;

// The projections of a layer's mixer in the order that the kernels expect, however the checkpoint has them.
struct MixerParts {
  TensorParts input;
  TensorParts gates;
  TensorParts output;

  // `config` is that of the rank that has `layer`.
  static MixerParts Of(const ModelConfig& config, const LayerWeights& layer);
};

inline TensorParts GateAndUp(const MlpWeights& mlp) {
  return mlp.gate_up.size() > 0 ? TensorParts{mlp.gate_up} : TensorParts{mlp.gate, mlp.up};
}

// A layer's tensors apart from its MLPs, as an executor holds them in its own types. What the layer lacks is empty.
template <typename Vector, typename Floats, typename Matrix>
struct JoinedLayer {
  Vector attention_norm;
  Matrix qkv;    // in a recurrent layer, z too: see DeltaShape
  Matrix gates;  // of gated attention's output, or a recurrent layer's b and a
  Vector qkv_bias, query_norm, key_norm;
  Vector convolution, delta_norm;
  Floats log_rates, decay_biases;
  Floats sinks;
  Matrix output;
  Vector output_bias;
  Vector mixer_output_norm, mlp_norm, mlp_output_norm;
  Matrix router;
  Floats router_bias;
  Vector shared_gate;
  Floats scalar;
  Vector shared_output_norm, routed_input_norm, routed_output_norm, router_norm;
  Floats expert_scales;

  // `load` copies tensors to the executor's device. Vector may round them to bf16, and Matrix may keep them quantised.
  template <typename Loader>
  static JoinedLayer Load(const ModelConfig& config, const LayerWeights& layer, Loader& load) {
    const MixerParts mixer = MixerParts::Of(config, layer);
    const DeltaWeights& delta = layer.delta;
    const bool is_linear = layer.linear_router.size() > 0;
    const WeightTensor& router = is_linear                        ? layer.linear_router
                                 : layer.normed_router.size() > 0 ? layer.normed_router
                                                                  : layer.router;
    return {.attention_norm = load.Vector({layer.attention_norm}),
            .qkv = load.Matrix(mixer.input),
            .gates = mixer.gates.empty()     ? Matrix{}
                     : delta.norm.size() > 0 ? load.Bf16Matrix(mixer.gates)
                                             : load.Matrix(mixer.gates),
            .qkv_bias = load.Vector({layer.query_bias, layer.key_bias, layer.value_bias}),
            .query_norm = load.Vector({layer.query_norm}),
            .key_norm = load.Vector({layer.key_norm}),
            .convolution = load.Vector({delta.query_taps, delta.key_taps, delta.value_taps}),
            .delta_norm = load.Vector({delta.norm}),
            .log_rates = load.Floats(delta.log_rates),
            .decay_biases = load.Floats(delta.decay_biases),
            .sinks = load.Floats(layer.sinks),
            .output = load.Matrix(mixer.output),
            .output_bias = load.Vector({layer.output_bias}),
            .mixer_output_norm = load.Vector({layer.mixer_output_norm}),
            .mlp_norm = load.Vector({layer.mlp_norm, layer.mlp_input_norm}),
            .mlp_output_norm = load.Vector({layer.mlp_output_norm}),
            .router = router.size() > 0 ? load.Matrix({router}) : Matrix{},
            .router_bias = load.Floats(is_linear ? layer.linear_router_bias : layer.router_bias),
            .shared_gate = load.Vector({layer.shared_gate}),
            .scalar = load.Floats(layer.scalar),
            .shared_output_norm = load.Vector({layer.shared_output_norm}),
            .routed_input_norm = load.Vector({layer.routed_input_norm}),
            .routed_output_norm = load.Vector({layer.routed_output_norm}),
            .router_norm = load.Vector({layer.router_norm}),
            .expert_scales = load.Floats(layer.expert_scales)};
  }
};

}  // namespace sfi
