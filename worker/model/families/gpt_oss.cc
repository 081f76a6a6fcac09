#include "base/status_macros.h"
#include "kernels/common/int4.h"
#include "worker/model/families/experts.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

absl::Status DescribeGptOss(const ConfigFields& top, ModelConfig& config) {
  SFI_RETURN_IF_ERROR(ReadExpertSizes(top, {.count = "num_local_experts", .width = "intermediate_size"}, config));
  config.experts.router.normalise = true;
  SFI_ASSIGN_OR_RETURN(const double limit, top.Positive("swiglu_limit", kGateLimit));
  if (limit != kGateLimit) return RefuseConfig("a swiglu_limit other than ", kGateLimit, " is not supported");
  const bool fills_groups = config.hidden_size % kMxfp4Group == 0 && config.intermediate_size % kMxfp4Group == 0;
  if (config.is_quantized() && !fills_groups) {
    return RefuseConfig("in mxfp4, hidden_size and intermediate_size must be multiples of ", kMxfp4Group);
  }
  SFI_ASSIGN_OR_RETURN(const bool biases, top.Flag("attention_bias", true));
  for (int32_t index = 0; index < config.num_layers(); ++index) {
    LayerSpec& layer = config.layers[index];
    layer.qkv_bias = layer.output_bias = biases;
    if (!top.Has("layer_types") && index % 2 == 1) layer.window = 0;
  }
  return absl::OkStatus();
}

}  // namespace

const Family kGptOss = {
    .architecture = "GptOssForCausalLM",
    .model_type = "gpt_oss",
    .defaults = R"({"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "rms_norm_eps": 1e-5,
                    "num_experts_per_tok": 4})",
    .layer = {.qkv_bias = true, .attention_sinks = true, .has_experts = true, .activation = Activation::kClamped},
    .describe = DescribeGptOss};

}  // namespace sfi
