#include "worker/model/model_config.h"

#include <gtest/gtest.h>

#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace sfi {
namespace {

using Members = std::map<std::string, std::string>;

// A small Qwen3 config, with some members replaced by other JSON.
std::string ConfigText(Members members) {
  members.insert({{"architectures", R"(["Qwen3ForCausalLM"])"},
                  {"num_hidden_layers", "4"},
                  {"hidden_size", "256"},
                  {"intermediate_size", "512"},
                  {"num_attention_heads", "4"},
                  {"num_key_value_heads", "2"},
                  {"head_dim", "128"},
                  {"vocab_size", "1000"},
                  {"max_position_embeddings", "40960"},
                  {"rms_norm_eps", "1e-5"},
                  {"rope_theta", "1000000"}});
  const auto format = [](std::string* out, const auto& member) {
    absl::StrAppend(out, "\"", member.first, "\":", member.second);
  };
  return absl::StrCat("{", absl::StrJoin(members, ",", format), "}");
}

absl::StatusOr<ModelConfig> Parse(const Members& members) { return ParseModelConfig(ConfigText(members)); }

// A 1 for each layer in which the field is set.
template <typename Field>
std::string Pattern(const Members& members, Field field) {
  const ModelConfig config = DescribeModel(ConfigText(members)).value();
  std::string pattern;
  for (const LayerSpec& layer : config.layers) pattern += layer.*field > 0 ? '1' : '0';
  return pattern;
}

const Members::value_type kGemma4 = {"architectures", R"(["Gemma4ForCausalLM"])"};
const Members::value_type kNoLayerEmbeddings = {"hidden_size_per_layer_input", "0"};
const Members::value_type kGemma3 = {"architectures", R"(["Gemma3ForCausalLM"])"};
const Members::value_type kGptOss = {"architectures", R"(["GptOssForCausalLM"])"};
const Members::value_type kQwen35 = {"architectures", R"(["Qwen3_5ForCausalLM"])"};
const Members::value_type kLlama = {"architectures", R"(["LlamaForCausalLM"])"};
const Members::value_type kMistral = {"architectures", R"(["MistralForCausalLM"])"};
const Members::value_type kQwen2 = {"architectures", R"(["Qwen2ForCausalLM"])"};
const Members::value_type kSmolLm3 = {"architectures", R"(["SmolLM3ForCausalLM"])"};

Members Moe(Members members) {
  members.insert({{"architectures", R"(["Qwen3MoeForCausalLM"])"},
                  {"num_experts", "8"},
                  {"num_experts_per_tok", "2"},
                  {"moe_intermediate_size", "64"}});
  return members;
}

Members Glm(Members members) {
  members.insert({{"architectures", R"(["Glm4MoeForCausalLM"])"},
                  {"n_routed_experts", "8"},
                  {"num_experts_per_tok", "3"},
                  {"moe_intermediate_size", "64"}});
  return members;
}

// The outer config of a multimodal checkpoint, around a text model of this type.
std::string Mistral3(const char* type, Members text, const char* outer = "") {
  text.insert({{"architectures", "null"}, {"model_type", type}, {"sliding_window", "null"}});
  return absl::StrCat(R"({"model_type": "mistral3", )", outer, R"("text_config": )", ConfigText(text), "}");
}

TEST(ModelConfigTest, ReadsWhichLayersHaveExperts) {
  const ExpertConfig usual = Parse(Moe({})).value().experts;
  EXPECT_TRUE(usual.count == 8 && usual.per_token == 2 && !usual.router.normalise);
  EXPECT_EQ(Pattern(Moe({}), &LayerSpec::has_experts), "1111");
  const Members some = {{"num_experts", "null"},
                        {"num_local_experts", "4"},
                        {"decoder_sparse_step", "2"},
                        {"mlp_only_layers", "[3, 70]"}};
  EXPECT_EQ(Pattern(Moe(some), &LayerSpec::has_experts), "0100");
}

TEST(ModelConfigTest, ReadsEachArchitecture) {
  const ModelConfig qwen3 = Parse({{"tie_word_embeddings", "true"}}).value();
  EXPECT_EQ(qwen3.head_dim, 128) << "the config's value, not hidden size over heads";
  EXPECT_EQ(qwen3.qkv_width(), 8 * 128);
  EXPECT_EQ(qwen3.max_context, 40960);
  EXPECT_EQ(qwen3.norm_epsilon, 1e-5F);
  EXPECT_TRUE(qwen3.layers[0].qk_norm && qwen3.tied_embeddings && !qwen3.layers[0].qkv_bias);

  const ModelConfig qwen2 =
      Parse({kQwen2, {"head_dim", "null"}, {"sliding_window", "4096"}, {"use_sliding_window", "false"}}).value();
  EXPECT_EQ(qwen2.head_dim, 64);
  EXPECT_TRUE(qwen2.layers[0].qkv_bias && !qwen2.layers[0].qk_norm && !qwen2.tied_embeddings);

  const ModelConfig llama =
      Parse({{"architectures", "null"}, {"model_type", R"("llama")"}, {"num_key_value_heads", "null"}}).value();
  EXPECT_EQ(llama.architecture, "LlamaForCausalLM");
  EXPECT_EQ(llama.group_size(), 1);
  EXPECT_TRUE(!llama.layers[0].qkv_bias && !llama.layers[0].qk_norm);
}

TEST(ModelConfigTest, GlmHasTheDefaultsOfTransformers) {
  const ModelConfig config = Parse(Glm({})).value();
  EXPECT_EQ(config.rotary.dims(), 64);
  EXPECT_EQ(config.experts.shared_size, 64);
  EXPECT_TRUE(config.experts.router.normalise && !config.layers[0].qkv_bias && !config.layers[0].qk_norm);
  EXPECT_EQ(config.unused_prefixes, std::vector<std::string>{"model.layers.4."});
  EXPECT_EQ(Pattern(Glm({}), &LayerSpec::has_experts), "0111");
  EXPECT_EQ(Pattern(Glm({{"first_k_dense_replace", "0"}}), &LayerSpec::router_bias), "1111");
  EXPECT_EQ(Parse(Glm({{"n_shared_experts", "0"}})).value().experts.shared_size, 0);
  EXPECT_TRUE(Parse(Glm({{"num_nextn_predict_layers", "0"}})).value().unused_prefixes.empty());
}

TEST(ModelConfigTest, ReadsTheTextModelOfAMultimodalCheckpoint) {
  const Members rope = {
      {"rope_parameters", R"({"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 64})"}};
  const ModelConfig config = ParseModelConfig(Mistral3(R"("ministral3")", rope)).value();
  EXPECT_EQ(config.architecture, "Mistral3ForConditionalGeneration");
  EXPECT_EQ(config.query_scaling.At(63), 1);
  EXPECT_FLOAT_EQ(config.query_scaling.At(128), 1.1098612F);  // 1 + ln(3) / 10
  EXPECT_TRUE(config.head_is_optional && !config.tied_embeddings);

  const ModelConfig older = ParseModelConfig(Mistral3("null", rope, R"("tie_word_embeddings": false,)")).value();
  EXPECT_EQ(older.query_scaling.beta, 0) << "transformers' Mistral ignores the key";
  EXPECT_FALSE(older.head_is_optional);

  for (const auto& [text, cause] : {std::pair{Mistral3(R"("mistral4")", {}), "architecture mistral4 is not"},
                                    {Mistral3("null", {{"vocab_size", "null"}}), "text_config.vocab_size is missing"},
                                    {R"({"model_type": "mistral3"})", "text_config is missing"}}) {
    EXPECT_NE(ParseModelConfig(text).status().message().find(cause), std::string::npos) << cause;
  }
}

TEST(ModelConfigTest, ReadsWhichLayersRotate) {
  const auto rotating = [](const Members& members) { return Pattern(members, &LayerSpec::rotates); };
  EXPECT_EQ(rotating({kSmolLm3}), "1110");
  EXPECT_EQ(rotating({kSmolLm3, {"no_rope_layer_interval", "2"}}), "1010");
  EXPECT_EQ(rotating({kSmolLm3, {"no_rope_layer_interval", "2"}, {"no_rope_layers", "[0, 1, 1, 1, 0]"}}), "0111");
  EXPECT_EQ(rotating({kLlama, {"no_rope_layers", "[0, 0, 0, 0]"}}), "1111") << "transformers' Llama ignores the key";
}

TEST(ModelConfigTest, ReadsWhichLayersHaveAWindow) {
  EXPECT_EQ(Pattern({kMistral}, &LayerSpec::window), "1111") << "transformers' default";
  EXPECT_EQ(Pattern({kMistral, {"sliding_window", "null"}}, &LayerSpec::window), "0000");
  EXPECT_EQ(Pattern({kMistral, {"sliding_window", "40960"}}, &LayerSpec::window), "0000") << "it holds the context";
  EXPECT_EQ(Pattern({kQwen2, {"use_sliding_window", "true"}, {"max_window_layers", "3"}}, &LayerSpec::window), "0001");
}

TEST(ModelConfigTest, OnlyAttentionLayersHaveKv) {
  const char* types = R"(["linear_attention", "full_attention", "linear_attention", "full_attention"])";
  const ModelConfig config = DescribeModel(ConfigText({{"layer_types", types}})).value();
  EXPECT_EQ((std::vector{config.KvIndex(1), config.KvIndex(3), LayoutOf(config, 1).num_layers}),
            (std::vector{0, 1, 2}));
}

TEST(ModelConfigTest, GemmasLocalLayersHaveTheirOwnRotaryEmbeddingAndNoMoreWindowThanContext) {
  Members members = {
      kGemma3, {"sliding_window_pattern", "2"}, {"rope_scaling", R"({"rope_type": "linear", "factor": 8})"}};
  EXPECT_EQ(Pattern(members, &LayerSpec::window), "1010");
  const ModelConfig config = Parse(members).value();
  EXPECT_EQ(config.rotary.inverse_frequencies.front(), 0.125F);
  EXPECT_EQ(config.local_rotary.inverse_frequencies.front(), 1);
  EXPECT_EQ(config.max_context, 40960);
  members["sliding_window"] = "1000000";
  EXPECT_EQ(Parse(members).value().window_shape().window, 40960);
}

TEST(ModelConfigTest, Gemma4sFullLayersHaveTheirOwnHeadsInEitherSpelling) {
  const Members published = {
      kGemma4,
      kNoLayerEmbeddings,
      {"head_dim", "128"},
      {"attention_k_eq_v", "true"},
      {"layer_types", R"(["sliding_attention", "full_attention", "sliding_attention", "sliding_attention"])"},
      {"global_head_dim", "256"},
      {"num_global_key_value_heads", "1"}};
  Members saved = published;
  saved["global_head_dim"] = saved["num_global_key_value_heads"] = "null";
  saved["per_layer_config"] =
      R"({"01": {"head_dim": 256, "num_key_value_heads": 1}, "03": {"head_dim": 256, "num_key_value_heads": 1}})";
  for (const Members& members : {published, saved}) {
    EXPECT_EQ(Pattern(members, &LayerSpec::values_from_keys), "0101") << "the last layer always has full attention";
    const ModelConfig config = Parse(members).value();
    const WindowShape window = config.window_shape();
    EXPECT_EQ((std::vector{config.num_kv_heads, config.head_dim, window.num_kv_heads, window.head_dim}),
              (std::vector{1, 256, 2, 128}));
    EXPECT_EQ(config.local_rotary.dims(), 128);
    EXPECT_GT(config.rotary.inverse_frequencies.at(31), 0);
    EXPECT_EQ(config.rotary.inverse_frequencies.at(32), 0);
  }
}

TEST(ModelConfigTest, AHybridWithoutLayerTypesAttendsAtAnInterval) {
  EXPECT_EQ(Pattern({kQwen35}, &LayerSpec::qk_norm), "0001");
  EXPECT_EQ(Pattern({kQwen35, {"full_attention_interval", "2"}}, &LayerSpec::qk_norm), "0101");
  EXPECT_EQ(Parse({kQwen35}).value().num_state_heads(), 3 * 32);
}

TEST(ModelConfigTest, YarnExtendsTheContextInEverySpelling) {
  const std::string yarn = R"("factor": 4.0, "original_max_position_embeddings": 32768})";
  const ModelConfig older = Parse({{"rope_scaling", R"({"type": "yarn", )" + yarn}}).value();
  EXPECT_EQ(older.max_context, 131072);
  EXPECT_GT(older.rotary.amplitude, 1.1F);
  for (const Members& members : std::vector<Members>{
           {{"rope_theta", "null"}, {"rope_parameters", R"({"rope_type": "yarn", "rope_theta": 1e6, )" + yarn}},
           // An override in one spelling, on a checkpoint in the other.
           {{"rope_parameters", R"({"rope_type": "yarn", )" + yarn}},
           {{"rope_theta", "null"},
            {"rope_parameters", R"({"rope_type": "default", "rope_theta": 1e6})"},
            {"rope_scaling", R"({"rope_type": "yarn", )" + yarn}}}) {
    const ModelConfig config = Parse(members).value();
    EXPECT_EQ(config.max_context, older.max_context);
    EXPECT_EQ(config.rotary.inverse_frequencies, older.rotary.inverse_frequencies);
  }
}

TEST(ModelConfigTest, YarnTakesTheKeysOfVllm) {
  const auto amplitude = [](const std::string& keys) {
    return Parse({{"rope_scaling", R"({"type": "yarn", "factor": 4, )" + keys + "}"}}).value().rotary.amplitude;
  };
  constexpr float kGain = 1.1386294F;  // 1 + ln(4) / 10
  EXPECT_FLOAT_EQ(amplitude(R"("attn_factor": 1)"), kGain);
  EXPECT_FLOAT_EQ(amplitude(R"("attn_factor": 0.5)"), kGain / 2);
  EXPECT_FLOAT_EQ(amplitude(R"("attn_factor": 0.5, "apply_yarn_scaling": false)"), 0.5);
  EXPECT_FLOAT_EQ(amplitude(R"("attn_factor": 0.87824886, "attention_factor": 1)"), 1);
}

TEST(ModelConfigTest, RefusesByName) {
  const std::vector<std::pair<Members, std::string>> cases = {
      {{{"architectures", "null"}, {"model_type", R"("mixtral")"}}, "architecture mixtral is not supported"},
      {{kQwen35, {"linear_key_head_dim", "64"}}, "linear_key_head_dim of 64"},
      {{kQwen35, {"linear_conv_kernel_dim", "3"}}, "linear_conv_kernel_dim of 3"},
      {{kQwen35, {"linear_num_value_heads", "24"}}, "linear_num_value_heads (24) is not a multiple"},
      {{kQwen35, {"full_attention_interval", "5"}}, "has only recurrent layers"},
      {{kGptOss, {"num_local_experts", "8"}, {"swiglu_limit", "10"}}, "swiglu_limit"},
      {{kGptOss, {"num_local_experts", "8"}, {"quantization_config", R"({"quant_method": "awq"})"}},
       "with awq (quantization_config) are not"},
      {Moe({{"quantization_config", R"({"quant_method": "mxfp4"})"}}), "with mxfp4 (quantization_config) are not"},
      {{kGemma3, {"hidden_activation", R"("silu")"}}, "silu (hidden_activation)"},
      {{kGemma4, kNoLayerEmbeddings, {"head_dim", "512"}}, "512 is not supported in sliding_attention layers"},
      {{kGemma4}, "hidden_size_per_layer_input is not supported"},
      {{kGemma4, kNoLayerEmbeddings, {"num_kv_shared_layers", "2"}}, "num_kv_shared_layers"},
      {{kGemma4, kNoLayerEmbeddings, {"use_bidirectional_attention", R"("all")"}}, "use_bidirectional_attention"},
      {{kGemma4, kNoLayerEmbeddings, {"global_head_dim", "96"}}, "a head_dim of 96"},
      {{kGemma4, kNoLayerEmbeddings, {"per_layer_config", R"({"0": {"head_dim": 64}})"}}, "per_layer_config"},
      {{kGemma4, kNoLayerEmbeddings, {"per_layer_config", R"({"3": {"hidden_size": 64}})"}}, "per_layer_config"},
      {{kGemma4, kNoLayerEmbeddings, {"per_layer_config", R"({"9": {"head_dim": 64}})"}}, "per_layer_config"},
      {{kGemma3, {"final_logit_softcapping", "30"}}, "final_logit_softcapping"},
      {{kGemma3, {"use_bidirectional_attention", "true"}}, "use_bidirectional_attention"},
      {{kGemma3, {"rope_parameters", R"({"rope_type": "linear", "factor": 8})"}}, "must have the members"},
      {{kLlama, {"num_local_experts", "8"}}, "LlamaForCausalLM is a mixture"},
      {Moe({{"num_experts", "null"}}), "num_experts is missing"},
      {Moe({{"num_experts", "4096"}, {"num_hidden_layers", "4096"}}), "num_experts must be"},
      {Moe({{"num_experts_per_tok", "9"}}), "num_experts_per_tok"},
      {Moe({{"moe_intermediate_size", "100"}}), "moe_intermediate_size (100)"},
      {Moe({{"decoder_sparse_step", "0"}}), "decoder_sparse_step"},
      {Moe({{"mlp_only_layers", R"(["0"])"}}), "mlp_only_layers must be a list"},
      {Moe({{"use_sliding_window", "true"}, {"max_window_layers", "4"}}), "sliding_window"},
      {{{"quantization_config", R"({"quant_method": "modelopt"})"}}, "with modelopt"},
      {{{"quantization", R"({"bits": 4})"}}, "an unnamed method"},
      {Moe({{"quantization_config", R"({"quant_method": "gptq", "desc_act": true})"}}), "activation order"},
      {{{"architectures", "[]"}}, "architectures"},
      {{{"layer_types", R"(["full_attention", "linear_attention"])"}}, "linear_attention"},
      {{kQwen2, {"use_sliding_window", "true"}, {"max_window_layers", "0"}}, "has only sliding windows"},
      {{kLlama, {"sliding_window", "4096"}}, "sliding_window"},
      {{kSmolLm3, {"use_sliding_window", "true"}, {"sliding_window", "9"}, {"max_window_layers", "4"}},
       "sliding_window"},
      {{kSmolLm3, {"no_rope_layers", "[1, 0]"}}, "no_rope_layers has 2 entries for 4 layers"},
      {{kSmolLm3, {"no_rope_layers", R"("1110")"}}, "no_rope_layers must be a list"},
      {{kSmolLm3, {"no_rope_layer_interval", "0"}}, "no_rope_layer_interval"},
      {{{"dual_chunk_attention_config", R"({"chunk_size": 8})"}}, "dual_chunk_attention_config"},
      {{{"attention_bias", "true"}}, "attention_bias"},
      {{kLlama, {"mlp_bias", "true"}}, "mlp_bias"},
      {{{"hidden_act", R"("gelu")"}}, "gelu"},
      {{{"head_dim", "96"}}, "head_dim of 96"},
      {{{"num_key_value_heads", "3"}}, "num_key_value_heads"},
      {{{"hidden_size", "100"}}, "multiples of 8"},
      {{{"rope_theta", "null"}}, "rope_theta is missing"},
      {{{"rope_theta", "0"}}, "rope_theta"},
      {{{"rope_theta", "1e300"}}, "rope_theta"},
      {{{"rope_scaling", R"({"type": "dynamic", "factor": 2})"}}, "dynamic"},
      {{{"rope_parameters", R"({"rope_type": "longrope"})"}}, "longrope"},
      {{{"rope_scaling", R"({"rope_type": "llama3", "factor": 8})"}}, "rope_scaling.low_freq_factor"},
      {{{"rope_scaling", R"("yarn")"}}, "rope_scaling must be an object"},
      {{{"rope_scaling", R"({"type": "yarn", "attn_factor": 2, "attention_factor": 1})"}}, "attn_factor and"},
      {{{"rope_scaling", R"({"type": "yarn", "extrapolation_factor": 0.5})"}}, "extrapolation_factor"},
      {{{"partial_rotary_factor", "0.5"}}, "partial_rotary_factor other than 1 is not supported for Qwen3"},
      {Glm({{"partial_rotary_factor", "0.75"}}), "partial_rotary_factor of 0.75"},
      {Glm({{"n_group", "3"}}), "n_group (3) must divide"},
      {Glm({{"n_group", "8"}}), "groups of two or more"},
      {Glm({{"n_group", "4"}}), "topk_group (1) leaves fewer"},
      {Glm({{"topk_group", "2"}}), "topk_group must be"},
      {Glm({{"n_shared_experts", "-1"}}), "n_shared_experts must be a whole number from 0"},
      {Glm({{"routed_scaling_factor", "0"}}), "routed_scaling_factor"},
      {{{"vocab_size", "null"}}, "vocab_size is missing"},
      {{{"vocab_size", "-1"}}, "vocab_size"},
      {{{"num_hidden_layers", R"("4")"}}, "num_hidden_layers"},
      {{{"num_attention_heads", "0"}}, "num_attention_heads"},
      {{{"max_position_embeddings", "1e18"}}, "max_position_embeddings"},
      {{{"tie_word_embeddings", "1"}}, "tie_word_embeddings"},
      {{{"hidden_act", std::string(100000, '[') + std::string(100000, ']')}}, "hidden_act"},
      {{{"vocab_size", "{"}}, "not a JSON object"},
  };
  for (const auto& [members, cause] : cases) {
    const absl::Status status = Parse(members).status();
    EXPECT_TRUE(absl::IsInvalidArgument(status) && status.message().find(cause) != std::string::npos)
        << "expected " << cause << ", got " << status;
  }
}

}  // namespace
}  // namespace sfi
