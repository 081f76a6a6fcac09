#include "base/status_macros.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

absl::Status DescribeQueryScaling(const ConfigFields& top, ModelConfig& config) {
  constexpr char kBeta[] = "llama_4_scaling_beta";
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    SFI_ASSIGN_OR_RETURN(const ConfigFields rope, top.Object(key));
    if (rope.Number(kBeta, 0).value_or(1) == 0) continue;
    SFI_ASSIGN_OR_RETURN(const double beta, rope.Positive(kBeta));
    SFI_ASSIGN_OR_RETURN(const int32_t period, rope.Size("original_max_position_embeddings", kMaxContext));
    config.query_scaling = {static_cast<float>(beta), period};
  }
  return absl::OkStatus();
}

}  // namespace

// Llama's layers, with a sliding window unless the config sets it to null.
const Family kMistral = {.architecture = "MistralForCausalLM",
                         .model_type = "mistral",
                         .defaults = R"({"sliding_window": 4096, "num_key_value_heads": 8})"};

// Ministral 3 and Devstral 2.
const Family kMinistral3 = {.architecture = "Ministral3ForCausalLM",
                            .model_type = "ministral3",
                            .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5})",
                            .describe = DescribeQueryScaling};

// Either of those with a vision encoder. Mistral's releases have the first names, and transformers' modules the second.
const Multimodal kMistral3 = {
    .architecture = "Mistral3ForConditionalGeneration",
    .model_type = "mistral3",
    .text_model_type = "mistral",
    .ties_embeddings = true,
    .tensor_prefixes = {{"language_model.model.", "language_model.lm_head."}, {"model.language_model.", "lm_head."}},
    .unused_prefixes = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                        "model.multi_modal_projector."}};

}  // namespace sfi
