#include "worker/model/model_weights.h"

#include <bit>
#include <cstring>

#include "absl/strings/str_cat.h"
#include "common/check.h"
#include "kernels/common/random_weight.h"
#include "kernels/cpu/bf16.h"
#include "worker/model/tensor_list.h"

namespace sfi {
namespace {

float Fp16ToFloat(uint16_t half) {
  const uint32_t magnitude = (half & 0x7FFFU) << 13U;
  const bool finite = (half & 0x7C00U) != 0x7C00U;
  // The product moves the exponent's bias from 15 to 127, and normalises subnormals.
  const float value =
      finite ? std::bit_cast<float>(magnitude) * 0x1p112F : std::bit_cast<float>(magnitude | 0x7F800000U);
  return (half & 0x8000U) != 0 ? -value : value;
}

template <typename T>
T LoadUnaligned(const std::byte* data, int64_t index) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

}  // namespace

void ReadAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out) {
  SFI_CHECK(first >= 0 && first + std::ssize(out) <= tensor.size());
  if (out.empty()) return;
  const auto round_each = [&](auto value_at) {
    for (int64_t i = 0; i < std::ssize(out); ++i) out[i] = FloatToBf16(value_at(first + i));
  };
  switch (tensor.type) {
    case StoredType::kBf16:
      std::memcpy(out.data(), tensor.data + first * sizeof(uint16_t), out.size_bytes());
      break;
    case StoredType::kFp16:
      round_each([&](int64_t i) { return Fp16ToFloat(LoadUnaligned<uint16_t>(tensor.data, i)); });
      break;
    case StoredType::kFp32:
      round_each([&](int64_t i) { return LoadUnaligned<float>(tensor.data, i); });
      break;
    case StoredType::kRandom:
      round_each([&](int64_t i) { return tensor.random_center + RandomWeight(tensor.random_key, i); });
      break;
  }
}

int64_t ModelWeights::NumElements() const {
  int64_t total = embedding.size() + final_norm.size() + lm_head.size();
  for (const LayerWeights& layer : layers) {
    for (const WeightTensor* tensor : {&layer.attention_norm, &layer.query, &layer.key, &layer.value, &layer.query_bias,
                                       &layer.key_bias, &layer.value_bias, &layer.query_norm, &layer.key_norm,
                                       &layer.output, &layer.mlp_norm, &layer.gate, &layer.up, &layer.down}) {
      total += tensor->size();
    }
  }
  return total;
}

std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights) {
  std::vector<NamedTensor> list;
  std::string prefix;
  const auto add = [&](WeightTensor& tensor, const char* name, const std::vector<int64_t>& shape) {
    tensor.rows = shape.size() == 2 ? shape.front() : 1;
    tensor.columns = shape.back();
    list.push_back({prefix + name, shape, &tensor});
  };
  const int64_t hidden = config.hidden_size;
  add(weights.embedding, "model.embed_tokens.weight", {config.vocab_size, hidden});
  add(weights.final_norm, "model.norm.weight", {hidden});
  if (!config.tied_embeddings) add(weights.lm_head, kLmHeadName, {config.vocab_size, hidden});

  weights.layers.resize(config.num_layers);
  for (int32_t index = 0; index < config.num_layers; ++index) {
    LayerWeights& layer = weights.layers[index];
    prefix = absl::StrCat("model.layers.", index, ".");
    add(layer.attention_norm, "input_layernorm.weight", {hidden});
    add(layer.query, "self_attn.q_proj.weight", {config.query_width(), hidden});
    add(layer.key, "self_attn.k_proj.weight", {config.kv_width(), hidden});
    add(layer.value, "self_attn.v_proj.weight", {config.kv_width(), hidden});
    if (config.qkv_bias) {
      add(layer.query_bias, "self_attn.q_proj.bias", {config.query_width()});
      add(layer.key_bias, "self_attn.k_proj.bias", {config.kv_width()});
      add(layer.value_bias, "self_attn.v_proj.bias", {config.kv_width()});
    }
    if (config.qk_norm) {
      add(layer.query_norm, "self_attn.q_norm.weight", {config.head_dim});
      add(layer.key_norm, "self_attn.k_norm.weight", {config.head_dim});
    }
    add(layer.output, "self_attn.o_proj.weight", {hidden, config.query_width()});
    add(layer.mlp_norm, "post_attention_layernorm.weight", {hidden});
    add(layer.gate, "mlp.gate_proj.weight", {config.intermediate_size, hidden});
    add(layer.up, "mlp.up_proj.weight", {config.intermediate_size, hidden});
    add(layer.down, "mlp.down_proj.weight", {hidden, config.intermediate_size});
  }
  return list;
}

ModelWeights RandomWeights(const ModelConfig& config) {
  ModelWeights weights;
  uint64_t count = 0;
  for (const NamedTensor& named : ListTensors(config, weights)) {
    named.tensor->type = StoredType::kRandom;
    named.tensor->random_key = MixBits(++count);
    named.tensor->random_center = named.name.ends_with("norm.weight") ? 1.0F : 0.0F;
  }
  return weights;
}

}  // namespace sfi
