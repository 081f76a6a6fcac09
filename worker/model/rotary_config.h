#pragma once

#include "absl/status/status.h"
#include "worker/model/config_fields.h"
#include "worker/model/model_config.h"

namespace sfi {

// Whether the executors can rotate this share of a head's dimensions.
inline bool IsSupportedRotaryShare(double share) { return share == 1 || share == 0.5 || share == 0.25; }

// Sets `config.rotary`. YaRN also extends `config.max_context`.
absl::Status ReadRotary(const ConfigFields& top, bool may_be_partial, ModelConfig& config);

// Gemma's: that for the layers of full attention, and `config.local_rotary` for the others.
absl::Status ReadRotaryByLayerType(const ConfigFields& top, ModelConfig& config);

}  // namespace sfi
