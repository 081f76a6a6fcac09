#include "base/status_macros.h"
#include "worker/model/families/experts.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

// Despite its name, max_window_layers counts the first layers, which have no window. layer_types overrides it.
absl::Status DescribeFullLayers(const ConfigFields& top, ModelConfig& config) {
  if (top.Has("layer_types")) return absl::OkStatus();
  SFI_ASSIGN_OR_RETURN(const double full_layers, top.Number("max_window_layers", 0));
  for (int32_t layer = 0; layer < config.num_layers() && layer < full_layers; ++layer) config.layers[layer].window = 0;
  return absl::OkStatus();
}

}  // namespace

// Qwen's configs name a sliding_window even when use_sliding_window is off.
const Family kQwen2 = {.architecture = "Qwen2ForCausalLM",
                       .model_type = "qwen2",
                       .defaults = R"({"use_sliding_window": false, "sliding_window": 4096})",
                       .layer = {.qkv_bias = true},
                       .describe = DescribeFullLayers};

const Family kQwen3 = {.architecture = "Qwen3ForCausalLM",
                       .model_type = "qwen3",
                       .defaults = R"({"use_sliding_window": false, "sliding_window": 4096, "head_dim": 128})",
                       .layer = {.qk_norm = true},
                       .describe = DescribeFullLayers};

const Family kQwen3Moe = {.architecture = "Qwen3MoeForCausalLM",
                          .model_type = "qwen3_moe",
                          .defaults = R"({"use_sliding_window": false, "sliding_window": 4096})",
                          .layer = {.qk_norm = true, .has_experts = true},
                          .describe = DescribeQwenExperts};

}  // namespace sfi
