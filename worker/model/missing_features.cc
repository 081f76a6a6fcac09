#include "worker/model/missing_features.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "absl/strings/match.h"
#include "kernels/common/head_size.h"
#include "worker/model/quantization_config.h"
#include "worker/model/rotary_config.h"

namespace sfi {
namespace {

struct FeatureSign {
  const char* sign;
  const char* feature;
};

// A config has the feature if the key is there, and is not zero, false or empty.
constexpr auto kFeaturesByKey = std::to_array<FeatureSign>({
    {"kv_lora_rank", "latent attention"},
    {"index_topk", "an indexer for sparse attention"},
    {"attention_chunk_size", "chunked attention"},
    {"dual_chunk_attention_config", "dual chunk attention"},
    {"linear_num_value_heads", "recurrent layers"},
    {"mamba_d_state", "recurrent layers"},
    {"ssm_state_size", "recurrent layers"},
    {"num_kv_shared_layers", "layers that share KV"},
    {"hidden_size_per_layer_input", "an embedding for each layer"},
    {"global_head_dim", "heads of two sizes"},
    {"per_layer_config", "layers of different sizes"},
    {"rope_local_base_freq", "a rotary embedding for each kind of layer"},
    {"rope_interleaved", "an interleaved rotary embedding"},
    {"attn_logit_softcapping", "soft-capped logits"},
    {"final_logit_softcapping", "soft-capped logits"},
    {"mlp_bias", "biases in the MLP"},
    {"swiglu_limit", "a clamped activation"},
    {"shared_expert_intermediate_size", "a gate on the shared expert"},
});

// A key of the wrong type counts as absent here, since reading the model reports it.
class FeatureSurvey {
 public:
  explicit FeatureSurvey(ConfigFields model) : model_(std::move(model)) {}

  std::vector<std::string> Run(const LayerSpec& family_layer) && {
    // What the family has is not missing.
    if (family_layer.mixer == Mixer::kRecurrent) seen_.insert("recurrent layers");
    if (family_layer.activation == Activation::kClamped) seen_.insert("a clamped activation");
    if (family_layer.shared_gate) seen_.insert("a gate on the shared expert");
    const std::string type = model_.Text("model_type", "").value_or("");
    const bool is_gemma = absl::StartsWith(type, "gemma");
    if (is_gemma) seen_.insert({"a rotary embedding for each kind of layer", "the activation gelu_pytorch_tanh"});
    if (absl::StartsWith(type, "gemma4")) {
      seen_.insert({"heads of two sizes", "layers of different sizes", "soft-capped logits"});
    }
    for (const auto& [key, feature] : kFeaturesByKey) {
      if (IsSet(key)) Add(feature, key);
    }
    for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
      if (IsSet(key) && !family_layer.has_experts) Add("this family's mixture of experts", key);
    }
    // Gemma's published configs leave out the keys that are at their defaults, which differ from Llama's.
    const char* activation_key = is_gemma ? "hidden_activation" : "hidden_act";
    const std::string activation =
        model_.Text(activation_key, is_gemma ? "gelu_pytorch_tanh" : "silu").value_or("silu");
    if (activation != "silu" && activation != "swish") Add("the activation " + activation, activation_key);
    if (IsSet("attention_bias") && !family_layer.qkv_bias) Add("biases in attention", "attention_bias");
    SurveyHeads(is_gemma ? 256 : WidthOverHeads());
    SurveyLayerTypes(/*interleaves=*/is_gemma || type == "gpt_oss");
    SurveyRotary(model_);
    for (const char* key : {"rope_scaling", "rope_parameters"}) SurveyRotarySettings(key);
    return std::move(missing_);
  }

 private:
  void Add(const std::string& feature, const std::string& key) {
    if (seen_.insert(feature).second) missing_.push_back(key.empty() ? feature : absl::StrCat(feature, " (", key, ")"));
  }

  bool IsSet(const char* key) const {
    const nlohmann::json* value = model_.Find(key);
    return value != nullptr && !value->empty() && *value != 0 && *value != false;
  }

  double NumberOf(const char* key, double fallback) const { return model_.Number(key, fallback).value_or(fallback); }

  // Zero if either is unknown.
  int32_t WidthOverHeads() const {
    const int32_t heads = model_.Size("num_attention_heads", kMaxCount).value_or(0);
    return heads == 0 ? 0 : model_.Size("hidden_size", kMaxWidth).value_or(0) / heads;
  }

  void SurveyHeads(int32_t default_size) {
    const int32_t size = model_.Size("head_dim", kMaxWidth, default_size).value_or(0);
    if (size > 0 && !IsSupportedHeadDim(size) && !IsSet("kv_lora_rank"))
      Add(absl::StrCat("heads of ", size), "head_dim");
  }

  void SurveyLayerTypes(bool interleaves) {
    const double window = NumberOf("sliding_window", 0);
    const bool window_cuts = window > 0 && window < NumberOf("max_position_embeddings", kMaxContext);
    const std::vector<std::string> types = model_.Strings("layer_types").value_or(std::vector<std::string>());
    const bool all_slide = types.empty() ? !interleaves && model_.Flag("use_sliding_window", true).value_or(false) &&
                                               NumberOf("max_window_layers", 0) == 0
                                         : std::ranges::count(types, "sliding_attention") == std::ssize(types);
    for (const std::string& type : types) {
      if (type == "linear_attention" || type == "mamba") {
        Add("recurrent layers", "layer_types");
      } else if (type == "chunked_attention") {
        Add("chunked attention", "layer_types");
      } else if (type != "full_attention" && type != "attention" && type != "sliding_attention") {
        Add(type + " layers", "layer_types");
      }
    }
    if (all_slide && window_cuts) Add("a sliding window in every layer", "sliding_window");
  }

  void SurveyRotary(const ConfigFields& rope) {
    const double share = rope.Number("partial_rotary_factor", 1).value_or(1);
    if (!IsSupportedRotaryShare(share)) Add(absl::StrCat("partial rotary of ", share), "partial_rotary_factor");
  }

  // The settings are one object, or one for each kind of layer.
  void SurveyRotarySettings(const char* key) {
    const nlohmann::json* settings = model_.Find(key);
    if (settings == nullptr || !settings->is_object()) return;
    std::vector<const nlohmann::json*> objects = {settings};
    for (const nlohmann::json& member : *settings) {
      if (member.is_object()) objects.push_back(&member);
    }
    if (objects.size() > 1) Add("a rotary embedding for each kind of layer", key);
    for (const nlohmann::json* object : objects) {
      const ConfigFields rope(object, "");
      const std::string type = rope.Text(rope.Has("rope_type") ? "rope_type" : "type", "default").value_or("default");
      if (type == "proportional") continue;
      SurveyRotary(rope);
      if (type != "default" && type != "linear" && type != "llama3" && type != "yarn")
        Add("the rope type " + type, key);
    }
  }

  const ConfigFields model_;
  std::set<std::string> seen_;
  std::vector<std::string> missing_;
};

}  // namespace

std::vector<std::string> MissingFeatures(const ConfigFields& top, const LayerSpec& family_layer) {
  const absl::StatusOr<ConfigFields> text_model = top.Object("text_config");
  const bool is_nested = text_model.ok() && !text_model->empty();
  std::vector<std::string> missing = FeatureSurvey(is_nested ? *text_model : top).Run(family_layer);

  std::string quantization = UnsupportedQuantization(top);
  if (quantization.empty() && is_nested) quantization = UnsupportedQuantization(*text_model);
  if (!quantization.empty()) missing.push_back("weights quantised with " + quantization + " (quantization_config)");
  return missing;
}

}  // namespace sfi
