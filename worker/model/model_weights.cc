#include "worker/model/model_weights.h"

#include "absl/strings/str_cat.h"
#include "kernels/common/sampling.h"
#include "worker/model/tensor_list.h"

namespace sfi {
namespace {

class Lister {
 public:
  explicit Lister(const ModelConfig& config) : config_(config), hidden_(config.hidden_size) {}

  std::vector<NamedTensor> List(ModelWeights& weights) && {
    Add(weights.embedding, "model.embed_tokens.weight", {config_.vocab_size, hidden_});
    Add(weights.final_norm, "model.norm.weight", {hidden_});
    if (!config_.tied_embeddings) Add(weights.lm_head, kLmHeadName, {config_.vocab_size, hidden_});
    weights.layers.resize(config_.num_layers);
    weights.mixtures.resize(config_.num_layers);
    for (int32_t index = 0; index < config_.num_layers; ++index) {
      LayerWeights& layer = weights.layers[index];
      prefix_ = absl::StrCat("model.layers.", index, ".");
      AddAttention(layer);
      Add(layer.mlp_norm, "post_attention_layernorm.weight", {hidden_});
      if (config_.HasExperts(index)) {
        AddMixture(weights.mixtures[index]);
      } else {
        AddProjection(layer.gate, "mlp.gate_proj.weight", config_.intermediate_size, hidden_);
        AddProjection(layer.up, "mlp.up_proj.weight", config_.intermediate_size, hidden_);
        AddProjection(layer.down, "mlp.down_proj.weight", hidden_, config_.intermediate_size);
      }
    }
    return std::move(list_);
  }

 private:
  NamedTensor& Add(WeightTensor& tensor, const std::string& name, const std::vector<int64_t>& shape) {
    tensor.rows = shape.size() == 2 ? shape.front() : 1;
    tensor.columns = shape.back();
    return list_.emplace_back(NamedTensor{prefix_ + name, shape, &tensor});
  }

  NamedTensor& AddProjection(WeightTensor& tensor, const std::string& name, int64_t outputs, int64_t inputs) {
    NamedTensor& named = Add(tensor, name, {outputs, inputs});
    named.may_be_fp8 = config_.fp8_weights;
    return named;
  }

  void AddAttention(LayerWeights& layer) {
    Add(layer.attention_norm, "input_layernorm.weight", {hidden_});
    AddProjection(layer.query, "self_attn.q_proj.weight", config_.query_width(), hidden_);
    AddProjection(layer.key, "self_attn.k_proj.weight", config_.kv_width(), hidden_);
    AddProjection(layer.value, "self_attn.v_proj.weight", config_.kv_width(), hidden_);
    if (config_.qkv_bias) {
      Add(layer.query_bias, "self_attn.q_proj.bias", {config_.query_width()});
      Add(layer.key_bias, "self_attn.k_proj.bias", {config_.kv_width()});
      Add(layer.value_bias, "self_attn.v_proj.bias", {config_.kv_width()});
    }
    if (config_.qk_norm) {
      Add(layer.query_norm, "self_attn.q_norm.weight", {config_.head_dim});
      Add(layer.key_norm, "self_attn.k_norm.weight", {config_.head_dim});
    }
    AddProjection(layer.output, "self_attn.o_proj.weight", hidden_, config_.query_width());
  }

  void AddMixture(MixtureWeights& mixture) {
    const int64_t count = config_.experts.count;
    const int64_t width = config_.experts.intermediate_size;
    Add(mixture.router, "mlp.gate.weight", {count, hidden_});
    mixture.experts.resize(count);
    const std::string gate_up = prefix_ + "mlp.experts.gate_up_proj";
    const std::string down = prefix_ + "mlp.experts.down_proj";
    for (int64_t index = 0; index < count; ++index) {
      ExpertWeights& expert = mixture.experts[index];
      const std::string own = absl::StrCat("mlp.experts.", index, ".");
      AddProjection(expert.gate, own + "gate_proj.weight", width, hidden_).fused =
          FusedPlace{gate_up, {count, 2 * width, hidden_}, index};
      AddProjection(expert.up, own + "up_proj.weight", width, hidden_).fused =
          FusedPlace{gate_up, {count, 2 * width, hidden_}, index, width};
      AddProjection(expert.down, own + "down_proj.weight", hidden_, width).fused =
          FusedPlace{down, {count, hidden_, width}, index};
    }
  }

  const ModelConfig& config_;
  int64_t hidden_;
  std::string prefix_;
  std::vector<NamedTensor> list_;
};

// Whether the config exempts the tensor's module by its last names, or it or a module around it by the whole name.
bool IsUnconverted(const ModelConfig& config, std::string_view tensor) {
  const std::string_view module = tensor.substr(0, tensor.rfind('.'));
  for (size_t dot = module.find('.'); dot != std::string_view::npos; dot = module.find('.', dot + 1)) {
    if (config.unconverted_modules.contains(module.substr(0, dot))) return true;
    if (config.unconverted_modules.contains(module.substr(dot + 1))) return true;
  }
  return config.unconverted_modules.contains(module);
}

}  // namespace

int64_t ModelWeights::Sum(const std::function<int64_t(const WeightTensor&)>& measure) const {
  int64_t total = measure(embedding) + measure(final_norm) + measure(lm_head);
  for (const LayerWeights& layer : layers) {
    for (const WeightTensor* tensor : {&layer.attention_norm, &layer.query, &layer.key, &layer.value, &layer.query_bias,
                                       &layer.key_bias, &layer.value_bias, &layer.query_norm, &layer.key_norm,
                                       &layer.output, &layer.mlp_norm, &layer.gate, &layer.up, &layer.down}) {
      total += measure(*tensor);
    }
  }
  for (const MixtureWeights& mixture : mixtures) {
    total += measure(mixture.router);
    for (const ExpertWeights& expert : mixture.experts) {
      total += measure(expert.gate) + measure(expert.up) + measure(expert.down);
    }
  }
  return total;
}

std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights) {
  return Lister(config).List(weights);
}

ModelWeights RandomWeights(const ModelConfig& config) {
  ModelWeights weights;
  uint64_t count = 0;
  for (const NamedTensor& named : ListTensors(config, weights)) {
    const bool fp8 = named.may_be_fp8 && !IsUnconverted(config, named.name);
    named.tensor->type = fp8 ? StoredType::kRandomFp8 : StoredType::kRandom;
    named.tensor->random_key = MixBits(++count);
    named.tensor->random_center = named.name.ends_with("norm.weight") ? 1.0F : 0.0F;
  }
  return weights;
}

}  // namespace sfi
