#include "base/status_macros.h"
#include "worker/model/families/experts.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

absl::Status ReadSigmoidRouter(const ConfigFields& top, ExpertConfig& experts) {
  RouterRule& router = experts.router;
  router.scoring = RouterScoring::kSigmoid;
  SFI_ASSIGN_OR_RETURN(const double scale, top.Positive("routed_scaling_factor", 1));
  router.scale = static_cast<float>(scale);
  SFI_ASSIGN_OR_RETURN(router.groups, top.Size("n_group", kMaxExpertGroups, 1));
  SFI_ASSIGN_OR_RETURN(router.kept_groups, top.Size("topk_group", router.groups, 1));
  const int32_t group_size = experts.count / router.groups;
  if (experts.count % router.groups != 0 || group_size < 2) {
    return RefuseConfig("n_group (", router.groups, ") must divide the ", experts.count,
                        " experts into groups of two or more");
  }
  if (router.kept_groups * group_size < experts.per_token) {
    return RefuseConfig("topk_group (", router.kept_groups, ") leaves fewer experts than num_experts_per_tok (",
                        experts.per_token, ")");
  }
  return absl::OkStatus();
}

absl::Status DescribeGlm(const ConfigFields& top, ModelConfig& config) {
  ExpertConfig& experts = config.experts;
  SFI_RETURN_IF_ERROR(ReadExpertSizes(top, {.count = "n_routed_experts"}, config));
  SFI_RETURN_IF_ERROR(ReadSigmoidRouter(top, experts));
  SFI_ASSIGN_OR_RETURN(const int32_t shared, top.Count("n_shared_experts", kMaxWidth / experts.intermediate_size, 0));
  experts.shared_size = shared * experts.intermediate_size;

  SFI_ASSIGN_OR_RETURN(const bool qkv_bias, top.Flag("attention_bias"));
  SFI_ASSIGN_OR_RETURN(const bool qk_norm, top.Flag("use_qk_norm"));
  SFI_ASSIGN_OR_RETURN(const int32_t dense_layers, top.Count("first_k_dense_replace", kMaxCount, 1));
  for (int32_t index = 0; index < config.num_layers(); ++index) {
    LayerSpec& layer = config.layers[index];
    layer.qkv_bias = qkv_bias;
    layer.qk_norm = qk_norm;
    layer.has_experts = layer.router_bias = index >= dense_layers;
  }

  // The layers for multi-token prediction are numbered after the model's own.
  const char* mtp_key = top.Has("num_nextn_predict_layers") ? "num_nextn_predict_layers" : "num_mtp_layers";
  SFI_ASSIGN_OR_RETURN(const int32_t mtp_layers, top.Count(mtp_key, kMaxCount, 1));
  for (int32_t index = 0; index < mtp_layers; ++index) {
    config.unused_prefixes.push_back(absl::StrCat("model.layers.", config.num_layers() + index, "."));
  }
  return absl::OkStatus();
}

}  // namespace

// GLM-4.5 to 4.7. Its attention_bias gives queries, keys and values a bias, and the output none.
const Family kGlm4Moe = {.architecture = "Glm4MoeForCausalLM",
                         .model_type = "glm4_moe",
                         .defaults = R"({"partial_rotary_factor": 0.5, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
                                         "n_shared_experts": 1, "norm_topk_prob": true})",
                         .layer = {.qkv_bias = true, .has_experts = true},
                         .partial_rotary = true,
                         .describe = DescribeGlm};

}  // namespace sfi
