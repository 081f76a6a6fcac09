#include <utility>

#include "base/status_macros.h"
#include "worker/model/families/experts.h"
#include "worker/model/families/family.h"

// Qwen3-Next, Qwen3.5 and 3.6: gated DeltaNet layers between gated attention layers.
namespace sfi {
namespace {

// A text model that transformers has loaded from a multimodal checkpoint is saved with that one's names.
std::vector<TensorPrefixes> HybridPrefixes() { return {{}, {"model.language_model.", "lm_head."}}; }

absl::Status ReadDeltaShape(const ConfigFields& top, DeltaShape& delta) {
  for (const auto& [key, only] :
       {std::pair{"linear_key_head_dim", kDeltaHeadDim}, std::pair{"linear_value_head_dim", kDeltaHeadDim},
        std::pair{"linear_conv_kernel_dim", kConvolutionTaps}}) {
    SFI_ASSIGN_OR_RETURN(const int32_t size, top.Size(key, kMaxWidth, only));
    if (size != only) return RefuseConfig("a ", key, " of ", size, " is not supported; ", only, " is");
  }
  SFI_ASSIGN_OR_RETURN(delta.key_heads, top.Size("linear_num_key_heads", kMaxCount, 16));
  SFI_ASSIGN_OR_RETURN(delta.value_heads, top.Size("linear_num_value_heads", kMaxCount, 32));
  if (delta.value_heads % delta.key_heads == 0) return absl::OkStatus();
  return RefuseConfig("linear_num_value_heads (", delta.value_heads, ") is not a multiple of linear_num_key_heads (",
                      delta.key_heads, ")");
}

absl::Status DescribeHybrid(const ConfigFields& top, ModelConfig& config) {
  SFI_RETURN_IF_ERROR(ReadDeltaShape(top, config.delta));
  SFI_ASSIGN_OR_RETURN(const int32_t interval, top.Size("full_attention_interval", kMaxCount, 4));
  for (int32_t index = 0; index < config.num_layers(); ++index) {
    LayerSpec& layer = config.layers[index];
    if (!top.Has("layer_types") && (index + 1) % interval != 0) layer.mixer = Mixer::kRecurrent;
    layer.qk_norm = layer.mixer == Mixer::kAttention;
  }
  if (config.num_state_heads() == 0) config.delta = {};
  config.zero_centred_norms = config.gated_attention = true;
  config.tensor_prefixes = HybridPrefixes();
  config.unused_prefixes = {"mtp."};
  return absl::OkStatus();
}

absl::Status DescribeHybridExperts(const ConfigFields& top, ModelConfig& config) {
  SFI_RETURN_IF_ERROR(DescribeHybrid(top, config));
  SFI_RETURN_IF_ERROR(DescribeQwenExperts(top, config));
  ExpertConfig& experts = config.experts;
  experts.shared_name = "mlp.shared_expert";
  SFI_ASSIGN_OR_RETURN(experts.shared_size, top.Size("shared_expert_intermediate_size", kMaxWidth, 512));
  if (experts.shared_size % kWidthMultiple != 0) {
    return RefuseConfig("shared_expert_intermediate_size (", experts.shared_size, ") must be a multiple of ",
                        kWidthMultiple);
  }
  for (LayerSpec& layer : config.layers) layer.shared_gate = layer.has_experts;
  return absl::OkStatus();
}

// Its router always normalises.
absl::Status DescribeQwen35Experts(const ConfigFields& top, ModelConfig& config) {
  SFI_RETURN_IF_ERROR(DescribeHybridExperts(top, config));
  config.experts.router.normalise = true;
  return absl::OkStatus();
}

}  // namespace

const Family kQwen3Next = {
    .architecture = "Qwen3NextForCausalLM",
    .model_type = "qwen3_next",
    .defaults = R"({"head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25, "norm_topk_prob": true})",
    .layer = {.mixer = Mixer::kRecurrent, .has_experts = true, .shared_gate = true, .interleaved = true},
    .partial_rotary = true,
    .describe = DescribeHybridExperts};

// On text alone, their multimodal rotary embedding (mrope) is the plain one.
const Family kQwen35 = {.architecture = "Qwen3_5ForCausalLM",
                        .model_type = "qwen3_5_text",
                        .defaults = R"({"head_dim": 256, "num_key_value_heads": 4, "partial_rotary_factor": 0.25})",
                        .layer = {.mixer = Mixer::kRecurrent},
                        .partial_rotary = true,
                        .describe = DescribeHybrid};

// No layer uses its intermediate_size, which its configs leave out.
const Family kQwen35Moe = {
    .architecture = "Qwen3_5MoeForCausalLM",
    .model_type = "qwen3_5_moe_text",
    .defaults =
        R"({"head_dim": 256, "num_key_value_heads": 2, "partial_rotary_factor": 0.25, "intermediate_size": 512})",
    .layer = {.mixer = Mixer::kRecurrent, .has_experts = true, .shared_gate = true},
    .partial_rotary = true,
    .describe = DescribeQwen35Experts};

const Multimodal kQwen35Vision = {.architecture = "Qwen3_5ForConditionalGeneration",
                                  .model_type = "qwen3_5",
                                  .text_model_type = "qwen3_5_text",
                                  .ties_embeddings = false,
                                  .tensor_prefixes = HybridPrefixes(),
                                  .unused_prefixes = {"model.visual."}};

const Multimodal kQwen35MoeVision = {.architecture = "Qwen3_5MoeForConditionalGeneration",
                                     .model_type = "qwen3_5_moe",
                                     .text_model_type = "qwen3_5_moe_text",
                                     .ties_embeddings = false,
                                     .tensor_prefixes = HybridPrefixes(),
                                     .unused_prefixes = {"model.visual."}};

}  // namespace sfi
