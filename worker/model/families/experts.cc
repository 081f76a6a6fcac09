#include "worker/model/families/experts.h"

#include <algorithm>

#include "base/status_macros.h"

namespace sfi {

absl::Status ReadExpertSizes(const ConfigFields& top, ExpertKeys keys, ModelConfig& config) {
  constexpr int32_t kMaxExpertWidth = 1 << 18;
  constexpr int32_t kMaxExperts = 1 << 16;  // over all layers
  ExpertConfig& experts = config.experts;
  if (!top.Has(keys.count) && top.Has("num_local_experts")) keys.count = "num_local_experts";
  SFI_ASSIGN_OR_RETURN(experts.count, top.Size(keys.count, std::min(kMaxCount, kMaxExperts / config.num_layers())));
  SFI_ASSIGN_OR_RETURN(experts.per_token, top.Size(keys.per_token, experts.count));
  SFI_ASSIGN_OR_RETURN(experts.intermediate_size, top.Size(keys.width, kMaxExpertWidth));
  if (experts.intermediate_size % kWidthMultiple != 0) {
    return RefuseConfig(keys.width, " (", experts.intermediate_size, ") must be a multiple of ", kWidthMultiple);
  }
  SFI_ASSIGN_OR_RETURN(experts.router.normalise, top.Flag("norm_topk_prob"));
  return absl::OkStatus();
}

absl::Status DescribeQwenExperts(const ConfigFields& top, ModelConfig& config) {
  SFI_RETURN_IF_ERROR(ReadExpertSizes(top, {}, config));
  SFI_ASSIGN_OR_RETURN(const int32_t step, top.Size("decoder_sparse_step", kMaxCount, 1));
  SFI_ASSIGN_OR_RETURN(const std::vector<int64_t> plain, top.Integers("mlp_only_layers"));
  for (int32_t layer = 0; layer < config.num_layers(); ++layer) {
    config.layers[layer].has_experts = (layer + 1) % step == 0 && std::ranges::count(plain, layer) == 0;
  }
  return absl::OkStatus();
}

}  // namespace sfi
