#pragma once

#include "absl/status/status.h"
#include "worker/model/config_fields.h"
#include "worker/model/model_config.h"

namespace sfi {

// Reads the keys that all mixtures have. `count_key` is the family's own name for num_local_experts.
absl::Status ReadExpertSizes(const ConfigFields& top, const char* count_key, ModelConfig& config,
                             const char* width_key = "moe_intermediate_size");

// Those, and which layers have experts, as Qwen's configs say it.
absl::Status DescribeQwenExperts(const ConfigFields& top, ModelConfig& config);

}  // namespace sfi
