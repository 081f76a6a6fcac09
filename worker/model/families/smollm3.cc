#include "base/status_macros.h"
#include "worker/model/families/family.h"

namespace sfi {
namespace {

// Despite its name, no_rope_layers has a 1 for each layer that rotates. Without it, the interval decides.
absl::Status DescribeNopeLayers(const ConfigFields& top, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const int32_t interval, top.Size("no_rope_layer_interval", kMaxCount, 4));
  SFI_ASSIGN_OR_RETURN(const std::vector<int64_t> rotates, top.Integers("no_rope_layers"));
  if (top.Has("no_rope_layers") && std::ssize(rotates) < config.num_layers()) {
    return RefuseConfig("no_rope_layers has ", rotates.size(), " entries for ", config.num_layers(), " layers");
  }
  for (int32_t layer = 0; layer < config.num_layers(); ++layer) {
    config.layers[layer].rotates = rotates.empty() ? (layer + 1) % interval != 0 : rotates[layer] != 0;
  }
  return absl::OkStatus();
}

}  // namespace

const Family kSmolLm3 = {.architecture = "SmolLM3ForCausalLM",
                         .model_type = "smollm3",
                         .defaults = R"({"tie_word_embeddings": true, "use_sliding_window": false})",
                         .describe = DescribeNopeLayers};

}  // namespace sfi
