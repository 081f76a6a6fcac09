#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/numbers.h"
#include "base/status_macros.h"
#include "kernels/cpu/bf16.h"
#include "worker/model/families/experts.h"
#include "worker/model/families/family.h"
#include "worker/model/rotary_config.h"

namespace sfi {
namespace {

constexpr char kBidirectional[] = "use_bidirectional_attention";

absl::Status RefuseEmbeddingModel() {
  return RefuseConfig(kBidirectional, " is for embeddings, which are not supported");
}

// Without layer_types, one layer in every `period` has full attention.
absl::Status ReadWindows(const ConfigFields& top, int32_t period, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const std::vector<std::string> types, top.Strings("layer_types"));
  SFI_ASSIGN_OR_RETURN(const int32_t window, top.Size("sliding_window", INT32_MAX));
  for (int32_t index = 0; index < config.num_layers(); ++index) {
    LayerSpec& layer = config.layers[index];
    layer.local_rotary = index < std::ssize(types) ? types[index] == "sliding_attention" : (index + 1) % period != 0;
    layer.window = layer.local_rotary ? std::min(window, config.max_context) : 0;
  }
  return absl::OkStatus();
}

// Rounded to bf16, as it is wherever the model runs in that type.
float EmbeddingScale(const ModelConfig& config) {
  return Bf16ToFloat(FloatToBf16(std::sqrt(static_cast<float>(config.hidden_size))));
}

absl::Status DescribeGemma3(const ConfigFields& top, ModelConfig& config) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (top.Has(key)) return RefuseConfig(key, " is not supported");
  }
  SFI_ASSIGN_OR_RETURN(const bool bidirectional, top.Flag(kBidirectional));
  if (bidirectional) return RefuseEmbeddingModel();

  SFI_RETURN_IF_ERROR(ReadRotaryByLayerType(top, config));
  SFI_ASSIGN_OR_RETURN(const int32_t period, top.Size("sliding_window_pattern", kMaxCount, 6));
  SFI_RETURN_IF_ERROR(ReadWindows(top, period, config));
  SFI_ASSIGN_OR_RETURN(const double scalar, top.Positive("query_pre_attn_scalar", 256));
  for (LayerSpec& layer : config.layers) layer.query_scale = static_cast<float>(std::sqrt(config.head_dim / scalar));
  config.embedding_scale = EmbeddingScale(config);
  config.zero_centred_norms = true;
  return absl::OkStatus();
}

// What transformers saves in place of global_head_dim and num_global_key_value_heads: the keys that differ, by the
// index of the layer. Returns those of the layers of full attention, which must be the only ones and all alike.
absl::StatusOr<ConfigFields> FullLayerOverrides(const nlohmann::json& by_layer, const ModelConfig& config) {
  std::vector<nlohmann::json> expected(config.layers.size());
  std::vector<nlohmann::json> found(config.layers.size());
  const auto refusal = [] {
    return RefuseConfig(
        "per_layer_config may only set head_dim and num_key_value_heads, alike in all full_attention layers");
  };
  if (!by_layer.is_object()) return refusal();
  if (by_layer.empty()) return ConfigFields(&by_layer, "");
  for (const auto& entry : by_layer.items()) {
    const nlohmann::json& keys = entry.value();
    size_t index = 0;
    if (!absl::SimpleAtoi(entry.key(), &index) || index >= found.size() || !keys.is_object() ||
        keys.size() > keys.count("head_dim") + keys.count("num_key_value_heads")) {
      return refusal();
    }
    found[index] = keys;
  }
  for (size_t index = 0; index < expected.size(); ++index) {
    if (config.layers[index].has_pages()) expected[index] = by_layer.front();
  }
  if (found != expected) return refusal();
  return ConfigFields(&by_layer.front(), "per_layer_config.");
}

// The common keys have given the heads of the window layers.
absl::Status ReadFullAttentionHeads(const ConfigFields& top, bool values_from_keys, ModelConfig& config) {
  config.window_kv_heads = config.num_kv_heads;
  config.window_head_dim = config.head_dim;
  if (const nlohmann::json* by_layer = top.Find("per_layer_config")) {
    SFI_ASSIGN_OR_RETURN(const ConfigFields full, FullLayerOverrides(*by_layer, config));
    SFI_ASSIGN_OR_RETURN(config.head_dim, full.Size("head_dim", kMaxWidth, config.head_dim));
    SFI_ASSIGN_OR_RETURN(config.num_kv_heads, full.Size("num_key_value_heads", kMaxCount, config.num_kv_heads));
    return absl::OkStatus();
  }
  SFI_ASSIGN_OR_RETURN(config.head_dim, top.Size("global_head_dim", kMaxWidth, 512));
  if (values_from_keys) {
    SFI_ASSIGN_OR_RETURN(config.num_kv_heads, top.Size("num_global_key_value_heads", kMaxCount, config.num_kv_heads));
  }
  return absl::OkStatus();
}

// A layer's plain MLP stays beside the routed experts, as their shared expert.
absl::Status ReadGemma4Experts(const ConfigFields& top, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const bool has_experts, top.Flag("enable_moe_block"));
  for (LayerSpec& layer : config.layers) layer.has_experts = layer.norms_each_branch = has_experts;
  if (!has_experts) return absl::OkStatus();
  SFI_RETURN_IF_ERROR(ReadExpertSizes(top, {.per_token = "top_k_experts"}, config));
  config.experts.router.normalise = true;
  config.experts.shared_size = config.intermediate_size;
  config.experts.name = "experts";
  config.experts.shared_name = "mlp";
  return absl::OkStatus();
}

absl::Status DescribeGemma4(const ConfigFields& top, ModelConfig& config) {
  for (const char* key : {"num_kv_shared_layers", "hidden_size_per_layer_input"}) {
    SFI_ASSIGN_OR_RETURN(const int32_t count, top.Count(key, kMaxWidth, 0));
    if (count > 0) return RefuseConfig(key, " is not supported, so Gemma 4's sizes E2B and E4B are not");
  }
  SFI_ASSIGN_OR_RETURN(const std::string bidirectional, top.Text(kBidirectional, "vision"));
  if (bidirectional != "vision") return RefuseEmbeddingModel();

  SFI_RETURN_IF_ERROR(ReadWindows(top, 6, config));
  LayerSpec& last = config.layers.back();  // has full attention, whatever layer_types says
  last.window = 0;
  last.local_rotary = false;
  SFI_ASSIGN_OR_RETURN(const bool values_from_keys, top.Flag("attention_k_eq_v"));
  SFI_RETURN_IF_ERROR(ReadFullAttentionHeads(top, values_from_keys, config));
  for (LayerSpec& layer : config.layers) {
    layer.values_from_keys = values_from_keys && layer.has_pages();
    layer.query_scale = std::sqrt(static_cast<float>(config.HeadsOf(layer).head_dim));  // logits are not scaled down
  }
  SFI_RETURN_IF_ERROR(ReadRotaryByLayerType(top, config));
  if (top.Has("final_logit_softcapping")) {
    SFI_ASSIGN_OR_RETURN(const double cap, top.Positive("final_logit_softcapping"));
    config.logit_cap = static_cast<float>(cap);
  }
  config.embedding_scale = EmbeddingScale(config);
  return ReadGemma4Experts(top, config);
}

constexpr LayerSpec kGemma4Layer = {.qk_norm = true,
                                    .norms_values = true,
                                    .has_experts = true,
                                    .local_rotary = true,
                                    .sandwich_norms = true,
                                    .has_scalar = true,
                                    .activation = Activation::kGelu};

Multimodal Gemma4Multimodal(const char* architecture, const char* model_type, const char* text_model_type) {
  return {.architecture = architecture,
          .model_type = model_type,
          .text_model_type = text_model_type,
          .ties_embeddings = true,
          .tensor_prefixes = {{"model.language_model.", "lm_head."}},
          .unused_prefixes = {"model.vision_tower.", "model.vision_embedder.", "model.embed_vision.",
                              "model.audio_tower.", "model.embed_audio."}};
}

}  // namespace

// Its published configs leave out most keys that are at their defaults.
const Family kGemma3 = {
    .architecture = "Gemma3ForCausalLM",
    .model_type = "gemma3_text",
    .defaults = R"({"vocab_size": 262208, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 131072, "sliding_window": 4096, "tie_word_embeddings": true})",
    .layer = {.qk_norm = true, .local_rotary = true, .sandwich_norms = true, .activation = Activation::kGelu},
    .describe = DescribeGemma3};

const Multimodal kGemma3Vision = {
    .architecture = "Gemma3ForConditionalGeneration",
    .model_type = "gemma3",
    .text_model_type = "gemma3_text",
    .ties_embeddings = true,
    .tensor_prefixes = {{"language_model.model.", "language_model.lm_head."}, {"model.language_model.", "lm_head."}},
    .unused_prefixes = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                        "model.multi_modal_projector."}};

const Family kGemma4 = {
    .architecture = "Gemma4ForCausalLM",
    .model_type = "gemma4_text",
    .defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 131072, "sliding_window": 512, "tie_word_embeddings": true,
                    "hidden_size_per_layer_input": 256, "rope_parameters":
                    {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})",
    .layer = kGemma4Layer,
    .describe = DescribeGemma4};

// The same text model, with other defaults.
const Family kGemma4Unified = {
    .architecture = "Gemma4UnifiedForCausalLM",
    .model_type = "gemma4_unified_text",
    .defaults = R"({"vocab_size": 262144, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256,
                    "max_position_embeddings": 262144, "sliding_window": 1024, "tie_word_embeddings": true,
                    "rope_parameters":
                    {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})",
    .layer = kGemma4Layer,
    .describe = DescribeGemma4};

const Multimodal kGemma4Vision = Gemma4Multimodal("Gemma4ForConditionalGeneration", "gemma4", "gemma4_text");
const Multimodal kGemma4UnifiedVision =
    Gemma4Multimodal("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", "gemma4_unified_text");

}  // namespace sfi
