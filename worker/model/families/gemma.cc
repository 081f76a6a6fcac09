#include <cmath>

#include "base/status_macros.h"
#include "kernels/cpu/bf16.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

absl::Status DescribeGemma3(const ConfigFields& top, ModelConfig& config) {
  for (const char* key : {"attn_logit_softcapping", "final_logit_softcapping"}) {
    if (top.Has(key)) return RefuseConfig(key, " is not supported");
  }
  SFI_ASSIGN_OR_RETURN(const bool bidirectional, top.Flag("use_bidirectional_attention"));
  if (bidirectional) return RefuseConfig("use_bidirectional_attention is for embeddings, which are not supported");

  SFI_ASSIGN_OR_RETURN(const std::vector<std::string> types, top.Strings("layer_types"));
  SFI_ASSIGN_OR_RETURN(const int32_t pattern, top.Size("sliding_window_pattern", kMaxCount, 6));
  for (int32_t index = 0; index < config.num_layers(); ++index) {
    LayerSpec& layer = config.layers[index];
    layer.local_rotary = index < std::ssize(types) ? types[index] == "sliding_attention" : (index + 1) % pattern != 0;
    if (!layer.local_rotary) layer.window = 0;
  }
  SFI_ASSIGN_OR_RETURN(const double scalar, top.Positive("query_pre_attn_scalar", 256));
  config.query_scaling.constant = static_cast<float>(std::sqrt(config.head_dim / scalar));
  // Rounded to bf16, as it is wherever the model runs in that type.
  config.embedding_scale = Bf16ToFloat(FloatToBf16(std::sqrt(static_cast<float>(config.hidden_size))));
  config.zero_centred_norms = true;
  return absl::OkStatus();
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

}  // namespace sfi
