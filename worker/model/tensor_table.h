#pragma once

#include <cstdint>

#include "worker/model/model_weights.h"

// The one table of a model's tensors. Their names, shapes, formats and split over ranks all come from here.
namespace sfi {

// What a dimension of a tensor runs over. Tensor parallelism splits the last four.
enum class Axis : uint8_t { kOne, kHidden, kHead, kExperts, kVocabulary, kQueryHeads, kKvHeads, kMlp };

enum class WeightFormat : uint8_t {
  kGain,        // a norm's weights: floats, near 1 if random
  kFloat,       // bf16, fp16 or fp32
  kProjection,  // floats too, or as the quantization_config says
};

struct TensorKind {
  const char* name;  // in a checkpoint, after the prefix of its layer, and of its MLP or expert
  Axis rows;         // kOne for a vector
  Axis columns;
  WeightFormat format;
  bool LayerSpec::*only_if = nullptr;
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

inline constexpr TensorEntry<ModelWeights> kOfModel[] = {
    {&ModelWeights::embedding, {kEmbeddingName, kVocabulary, kHidden, kFloat}},
    {&ModelWeights::final_norm, {"model.norm.weight", kOne, kHidden, kGain}},
    {&ModelWeights::lm_head, {kLmHeadName, kVocabulary, kHidden, kFloat}},
};

inline constexpr TensorEntry<LayerWeights> kOfLayer[] = {
    {&LayerWeights::attention_norm, {"input_layernorm.weight", kOne, kHidden, kGain}},
    {&LayerWeights::query, {"self_attn.q_proj.weight", kQueryHeads, kHidden, kProjection}},
    {&LayerWeights::key, {"self_attn.k_proj.weight", kKvHeads, kHidden, kProjection}},
    {&LayerWeights::value, {"self_attn.v_proj.weight", kKvHeads, kHidden, kProjection}},
    {&LayerWeights::query_bias, {"self_attn.q_proj.bias", kOne, kQueryHeads, kFloat, &LayerSpec::qkv_bias}},
    {&LayerWeights::key_bias, {"self_attn.k_proj.bias", kOne, kKvHeads, kFloat, &LayerSpec::qkv_bias}},
    {&LayerWeights::value_bias, {"self_attn.v_proj.bias", kOne, kKvHeads, kFloat, &LayerSpec::qkv_bias}},
    {&LayerWeights::query_norm, {"self_attn.q_norm.weight", kOne, kHead, kGain, &LayerSpec::qk_norm}},
    {&LayerWeights::key_norm, {"self_attn.k_norm.weight", kOne, kHead, kGain, &LayerSpec::qk_norm}},
    {&LayerWeights::output, {"self_attn.o_proj.weight", kHidden, kQueryHeads, kProjection}},
    {&LayerWeights::mlp_norm, {"post_attention_layernorm.weight", kOne, kHidden, kGain}},
    {&LayerWeights::router, {"mlp.gate.weight", kExperts, kHidden, kFloat, &LayerSpec::has_experts}},
    {&LayerWeights::router_bias, {"mlp.gate.e_score_correction_bias", kOne, kExperts, kFloat, &LayerSpec::router_bias}},
};

inline constexpr TensorEntry<MlpWeights> kOfMlp[] = {
    {&MlpWeights::gate, {"gate_proj.weight", kMlp, kHidden, kProjection}},
    {&MlpWeights::up, {"up_proj.weight", kMlp, kHidden, kProjection}},
    {&MlpWeights::down, {"down_proj.weight", kHidden, kMlp, kProjection}},
};

}  // namespace tensor_table

// Calls visit(tensor, kind) for every tensor of `weights`, which may be const. Those that the model lacks are empty.
template <typename Weights, typename Visit>
void ForEachTensor(Weights& weights, Visit visit) {
  for (const auto& [member, kind] : tensor_table::kOfModel) visit(weights.*member, kind);
  for (auto& layer : weights.layers) {
    for (const auto& [member, kind] : tensor_table::kOfLayer) visit(layer.*member, kind);
    for (auto& mlp : layer.mlps) {
      for (const auto& [member, kind] : tensor_table::kOfMlp) visit(mlp.*member, kind);
    }
    for (const auto& [member, kind] : tensor_table::kOfMlp) visit(layer.shared_expert.*member, kind);
  }
}

}  // namespace sfi
