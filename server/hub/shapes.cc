#include "server/hub/shapes.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

namespace sfi {
namespace {

struct Family {
  std::string_view model_type;
  int32_t vocab_size;
  double rope_theta;
  std::string_view other_keys = "{}";  // as JSON; they override the shape's
};

constexpr Family kQwen3{"qwen3", 151936, 1e6};
constexpr Family kQwen3Moe{"qwen3_moe", 151936, 1e6,
                           R"({"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": true})"};
constexpr Family kSmolLm3{"smollm3", 128256, 5e6};
constexpr Family kGlmAir{"glm4_moe", 151552, 1e6,
                         R"({"n_routed_experts": 128, "num_experts_per_tok": 8, "attention_bias": true})"};
constexpr Family kDevstral{"mistral", 131072, 1e9, R"({"sliding_window": null})"};
constexpr Family kQwen35{"qwen3_5_text", 248320, 1e7, R"({"head_dim": 256})"};
constexpr Family kQwen35Moe{"qwen3_5_moe_text", 248320, 1e7,
                            R"({"head_dim": 256, "num_experts": 256, "num_experts_per_tok": 8})"};
constexpr Family kQwen3Next{"qwen3_next", 151936, 1e7,
                            R"({"head_dim": 256, "num_experts": 512, "num_experts_per_tok": 10})"};
constexpr Family kGemma3{"gemma3_text", 262208, 1e6, R"({"sliding_window": 1024, "query_pre_attn_scalar": 168})"};
constexpr Family kGemma4{"gemma4_text", 262144, 1e6,
                         R"({"head_dim": 256, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
                             "attention_k_eq_v": true, "num_global_key_value_heads": 4, "final_logit_softcapping": 30})"};
constexpr Family kGemma4Moe{"gemma4_text", 262144, 1e6,
                            R"({"head_dim": 256, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
                             "attention_k_eq_v": true, "num_global_key_value_heads": 2, "final_logit_softcapping": 30,
                             "enable_moe_block": true, "num_experts": 128, "top_k_experts": 8})"};
constexpr Family kGptOss20{
    "gpt_oss", 201088, 1.5e5,
    R"({"head_dim": 64, "num_local_experts": 32, "quantization_config": {"quant_method": "mxfp4"}})"};

struct Shape {
  std::string_view name;
  Family family;
  int32_t layers;
  int32_t hidden_size;
  int32_t intermediate_size;
  int32_t heads;
  int32_t kv_heads;
  bool tied_embeddings;
  int32_t expert_size = 0;
};

constexpr std::array kShapes = {
    Shape{"Qwen3-0.6B", kQwen3, 28, 1024, 3072, 16, 8, true},
    Shape{"Qwen3-4B", kQwen3, 36, 2560, 9728, 32, 8, true},
    Shape{"Qwen3-8B", kQwen3, 36, 4096, 12288, 32, 8, false},
    Shape{"Qwen3-30B-A3B", kQwen3Moe, 48, 2048, 6144, 32, 4, false, 768},
    Shape{"Qwen3-235B-A22B", kQwen3Moe, 94, 4096, 12288, 64, 4, false, 1536},
    Shape{"Qwen3-Next-80B-A3B", kQwen3Next, 48, 2048, 5120, 16, 2, false, 512},
    Shape{"Qwen3.5-9B", kQwen35, 32, 4096, 12288, 16, 4, false},
    Shape{"Qwen3.5-35B-A3B", kQwen35Moe, 40, 2048, 512, 16, 2, false, 512},
    Shape{"SmolLM3-3B", kSmolLm3, 36, 2048, 11008, 16, 4, true},
    Shape{"GLM-4.5-Air", kGlmAir, 46, 4096, 10944, 96, 8, false, 1408},
    Shape{"Gemma-3-27B", kGemma3, 62, 5376, 21504, 32, 16, true},
    Shape{"Gemma-4-31B", kGemma4, 60, 5376, 21504, 32, 16, true},
    Shape{"Gemma-4-26B-A4B", kGemma4Moe, 30, 2816, 2112, 16, 8, true, 704},
    Shape{"gpt-oss-20b", kGptOss20, 24, 2880, 2880, 64, 8, false},
    Shape{"Devstral-Small", kDevstral, 40, 5120, 32768, 32, 8, false},
};

}  // namespace

std::optional<std::string> ShapeConfig(std::string_view name, int32_t max_context, const std::string& overrides) {
  const bool fp8 = name.ends_with("-FP8");
  const bool awq = name.ends_with("-AWQ");
  if (fp8 || awq) name = name.substr(0, name.rfind('-'));
  const auto* shape = std::ranges::find(kShapes, name, &Shape::name);
  if (shape == kShapes.end()) return std::nullopt;
  nlohmann::json config = {{"model_type", shape->family.model_type},
                           {"num_hidden_layers", shape->layers},
                           {"hidden_size", shape->hidden_size},
                           {"intermediate_size", shape->intermediate_size},
                           {"num_attention_heads", shape->heads},
                           {"num_key_value_heads", shape->kv_heads},
                           {"head_dim", 128},
                           {"vocab_size", shape->family.vocab_size},
                           {"tie_word_embeddings", shape->tied_embeddings},
                           {"max_position_embeddings", max_context},
                           {"rope_theta", shape->family.rope_theta},
                           {"rms_norm_eps", 1e-6}};
  config.update(nlohmann::json::parse(shape->family.other_keys));
  if (shape->expert_size > 0) config["moe_intermediate_size"] = shape->expert_size;
  if (fp8) config["quantization_config"] = {{"quant_method", "fp8"}, {"weight_block_size", {128, 128}}};
  if (awq) config["quantization_config"] = {{"quant_method", "awq"}, {"bits", 4}, {"group_size", 128}};
  if (!overrides.empty()) config.merge_patch(nlohmann::json::parse(overrides));
  return config.dump();
}

}  // namespace sfi
