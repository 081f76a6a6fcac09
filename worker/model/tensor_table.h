#pragma once

#include <cstdint>

#include "worker/model/model_weights.h"

// The one table of a model's tensors. Their names, shapes, formats and split over ranks all come from here.
namespace sfi {

// What a dimension of a tensor runs over. Tensor parallelism splits those from kVocabulary on.
enum class Axis : uint8_t {
  kOne,
  kHidden,
  kHead,
  kExperts,
  kDeltaHead,
  kTaps,
  kHiddenOnce,  // only the first rank has it, since the ranks' results are summed
  kVocabulary,
  kQueryHeads,
  kQueriesAndGates,  // each head's query, and then its gate if attention is gated
  kKvHeads,
  kHeads,
  kMlp,
  kMlpPairs,
  kDeltaKeys,
  kDeltaValues,
  kDeltaValueHeads,
  kDeltaProjection,
  kDeltaGates,
};

enum class WeightFormat : uint8_t {
  kGain,        // a norm's weights: floats, near 1 if random
  kPlainGain,   // likewise, and never zero-centred
  kFloat,       // bf16, fp16 or fp32
  kProjection,  // floats too, or as the quantization_config says
};

struct TensorKind {
  const char* name;  // in a checkpoint, after the prefix of its layer, and of its MLP or expert
  Axis rows;         // kOne for a vector
  Axis columns;
  WeightFormat format;
  bool (*only_if)(const LayerSpec&) = nullptr;

  bool IsIn(const LayerSpec& layer) const { return only_if == nullptr || only_if(layer); }
};

inline constexpr char kEmbeddingName[] = "model.embed_tokens.weight";
inline constexpr char kLmHeadName[] = "lm_head.weight";

template <typename Owner>
struct TensorEntry {
  WeightTensor Owner::*member;
  TensorKind kind;
};

namespace tensor_table {

using enum Axis;
using enum WeightFormat;

template <bool LayerSpec::*kFlag, bool kValue = true>
constexpr bool Has(const LayerSpec& layer) {
  return layer.*kFlag == kValue;
}
constexpr bool Attends(const LayerSpec& layer) { return layer.mixer == Mixer::kAttention; }
constexpr bool Clamps(const LayerSpec& layer) { return layer.activation == Activation::kClamped; }
constexpr bool DoesNotClamp(const LayerSpec& layer) { return !Clamps(layer); }
constexpr bool HasUsualRouter(const LayerSpec& layer) {
  return layer.has_experts && !Clamps(layer) && !layer.norms_each_branch;
}
constexpr bool ProjectsValues(const LayerSpec& layer) { return Attends(layer) && !layer.values_from_keys; }
inline constexpr auto kBranchesNormed = Has<&LayerSpec::norms_each_branch>;
inline constexpr auto kSandwiched = Has<&LayerSpec::sandwich_norms>;
inline constexpr auto kInterleaved = Has<&LayerSpec::interleaved>;
inline constexpr auto kApart = Has<&LayerSpec::interleaved, false>;

inline constexpr TensorEntry<ModelWeights> kOfModel[] = {
    {&ModelWeights::embedding, {kEmbeddingName, kVocabulary, kHidden, kFloat}},
    {&ModelWeights::final_norm, {"model.norm.weight", kOne, kHidden, kGain}},
    {&ModelWeights::lm_head, {kLmHeadName, kVocabulary, kHidden, kFloat}},
};

inline constexpr TensorEntry<LayerWeights> kOfLayer[] = {
    {&LayerWeights::attention_norm, {"input_layernorm.weight", kOne, kHidden, kGain}},
    {&LayerWeights::query, {"self_attn.q_proj.weight", kQueriesAndGates, kHidden, kProjection, Attends}},
    {&LayerWeights::key, {"self_attn.k_proj.weight", kKvHeads, kHidden, kProjection, Attends}},
    {&LayerWeights::value, {"self_attn.v_proj.weight", kKvHeads, kHidden, kProjection, ProjectsValues}},
    {&LayerWeights::query_bias, {"self_attn.q_proj.bias", kOne, kQueryHeads, kFloat, Has<&LayerSpec::qkv_bias>}},
    {&LayerWeights::key_bias, {"self_attn.k_proj.bias", kOne, kKvHeads, kFloat, Has<&LayerSpec::qkv_bias>}},
    {&LayerWeights::value_bias, {"self_attn.v_proj.bias", kOne, kKvHeads, kFloat, Has<&LayerSpec::qkv_bias>}},
    {&LayerWeights::query_norm, {"self_attn.q_norm.weight", kOne, kHead, kGain, Has<&LayerSpec::qk_norm>}},
    {&LayerWeights::key_norm, {"self_attn.k_norm.weight", kOne, kHead, kGain, Has<&LayerSpec::qk_norm>}},
    {&LayerWeights::output, {"self_attn.o_proj.weight", kHidden, kQueryHeads, kProjection, Attends}},
    {&LayerWeights::output_bias, {"self_attn.o_proj.bias", kOne, kHiddenOnce, kFloat, Has<&LayerSpec::output_bias>}},
    {&LayerWeights::sinks, {"self_attn.sinks", kOne, kHeads, kFloat, Has<&LayerSpec::attention_sinks>}},
    {&LayerWeights::mlp_norm,
     {"post_attention_layernorm.weight", kOne, kHidden, kGain, Has<&LayerSpec::sandwich_norms, false>}},
    {&LayerWeights::mixer_output_norm, {"post_attention_layernorm.weight", kOne, kHidden, kGain, kSandwiched}},
    {&LayerWeights::mlp_input_norm, {"pre_feedforward_layernorm.weight", kOne, kHidden, kGain, kSandwiched}},
    {&LayerWeights::mlp_output_norm, {"post_feedforward_layernorm.weight", kOne, kHidden, kGain, kSandwiched}},
    {&LayerWeights::scalar, {"layer_scalar", kOne, kOne, kPlainGain, Has<&LayerSpec::has_scalar>}},
    {&LayerWeights::shared_output_norm, {"post_feedforward_layernorm_1.weight", kOne, kHidden, kGain, kBranchesNormed}},
    {&LayerWeights::routed_input_norm, {"pre_feedforward_layernorm_2.weight", kOne, kHidden, kGain, kBranchesNormed}},
    {&LayerWeights::routed_output_norm, {"post_feedforward_layernorm_2.weight", kOne, kHidden, kGain, kBranchesNormed}},
    {&LayerWeights::router_norm, {"router.scale", kOne, kHidden, kGain, kBranchesNormed}},
    {&LayerWeights::normed_router, {"router.proj.weight", kExperts, kHidden, kFloat, kBranchesNormed}},
    {&LayerWeights::expert_scales, {"router.per_expert_scale", kOne, kExperts, kPlainGain, kBranchesNormed}},
    {&LayerWeights::router, {"mlp.gate.weight", kExperts, kHidden, kFloat, HasUsualRouter}},
    {&LayerWeights::linear_router, {"mlp.router.weight", kExperts, kHidden, kFloat, Clamps}},
    {&LayerWeights::linear_router_bias, {"mlp.router.bias", kOne, kExperts, kFloat, Clamps}},
    {&LayerWeights::router_bias,
     {"mlp.gate.e_score_correction_bias", kOne, kExperts, kFloat, Has<&LayerSpec::router_bias>}},
    {&LayerWeights::shared_gate,
     {"mlp.shared_expert_gate.weight", kOne, kHidden, kFloat, Has<&LayerSpec::shared_gate>}},
};

// Names follow "linear_attn.". Entries of one name lie one below the other in that tensor.
inline constexpr TensorEntry<DeltaWeights> kOfDelta[] = {
    {&DeltaWeights::query, {"in_proj_qkv.weight", kDeltaKeys, kHidden, kProjection, kApart}},
    {&DeltaWeights::key, {"in_proj_qkv.weight", kDeltaKeys, kHidden, kProjection, kApart}},
    {&DeltaWeights::value, {"in_proj_qkv.weight", kDeltaValues, kHidden, kProjection, kApart}},
    {&DeltaWeights::z, {"in_proj_z.weight", kDeltaValues, kHidden, kProjection, kApart}},
    {&DeltaWeights::b, {"in_proj_b.weight", kDeltaValueHeads, kHidden, kProjection, kApart}},
    {&DeltaWeights::a, {"in_proj_a.weight", kDeltaValueHeads, kHidden, kProjection, kApart}},
    {&DeltaWeights::interleaved_qkvz, {"in_proj_qkvz.weight", kDeltaProjection, kHidden, kProjection, kInterleaved}},
    {&DeltaWeights::interleaved_ba, {"in_proj_ba.weight", kDeltaGates, kHidden, kProjection, kInterleaved}},
    {&DeltaWeights::query_taps, {"conv1d.weight", kDeltaKeys, kTaps, kFloat}},
    {&DeltaWeights::key_taps, {"conv1d.weight", kDeltaKeys, kTaps, kFloat}},
    {&DeltaWeights::value_taps, {"conv1d.weight", kDeltaValues, kTaps, kFloat}},
    {&DeltaWeights::log_rates, {"A_log", kOne, kDeltaValueHeads, kFloat}},
    {&DeltaWeights::decay_biases, {"dt_bias", kOne, kDeltaValueHeads, kFloat}},
    {&DeltaWeights::norm, {"norm.weight", kOne, kDeltaHead, kPlainGain}},
    {&DeltaWeights::output, {"out_proj.weight", kHidden, kDeltaValues, kProjection}},
};

inline constexpr TensorEntry<MlpWeights> kOfMlp[] = {
    {&MlpWeights::gate, {"gate_proj.weight", kMlp, kHidden, kProjection, DoesNotClamp}},
    {&MlpWeights::up, {"up_proj.weight", kMlp, kHidden, kProjection, DoesNotClamp}},
    {&MlpWeights::down, {"down_proj.weight", kHidden, kMlp, kProjection}},
    {&MlpWeights::gate_up, {"gate_up_proj.weight", kMlpPairs, kHidden, kProjection, Clamps}},
    {&MlpWeights::gate_up_bias, {"gate_up_proj.bias", kOne, kMlpPairs, kFloat, Clamps}},
    {&MlpWeights::down_bias, {"down_proj.bias", kOne, kHiddenOnce, kFloat, Clamps}},
};

}  // namespace tensor_table

// These call visit(tensor, kind) for every tensor of weights that may be const. Those that the model lacks are empty.
template <typename Layer, typename Visit>
void ForEachTensorOfLayer(Layer& layer, Visit visit) {
  for (const auto& [member, kind] : tensor_table::kOfLayer) visit(layer.*member, kind);
  for (const auto& [member, kind] : tensor_table::kOfDelta) visit(layer.delta.*member, kind);
  for (auto& mlp : layer.mlps) {
    for (const auto& [member, kind] : tensor_table::kOfMlp) visit(mlp.*member, kind);
  }
  for (const auto& [member, kind] : tensor_table::kOfMlp) visit(layer.shared_expert.*member, kind);
}

template <typename Weights, typename Visit>
void ForEachTensor(Weights& weights, Visit visit) {
  for (const auto& [member, kind] : tensor_table::kOfModel) visit(weights.*member, kind);
  for (auto& layer : weights.layers) ForEachTensorOfLayer(layer, visit);
}

}  // namespace sfi
