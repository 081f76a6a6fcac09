#pragma once

#include "absl/status/status.h"
#include "worker/model/config_fields.h"
#include "worker/model/model_config.h"

namespace sfi {

// A family's names for the sizes that all mixtures have.
struct ExpertKeys {
  const char* count = "num_experts";  // or num_local_experts
  const char* per_token = "num_experts_per_tok";
  const char* width = "moe_intermediate_size";
};

absl::Status ReadExpertSizes(const ConfigFields& top, ExpertKeys keys, ModelConfig& config);

// Those, and which layers have experts, as Qwen's configs say it.
absl::Status DescribeQwenExperts(const ConfigFields& top, ModelConfig& config);

}  // namespace sfi
