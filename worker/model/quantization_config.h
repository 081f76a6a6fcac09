#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "worker/model/config_fields.h"
#include "worker/model/quantization.h"

namespace sfi {

// Reads the member quantization_config of `top`, which may be absent.
absl::StatusOr<Quantization> ReadQuantization(const ConfigFields& top);

// That quantisation in words if it is well formed but not supported, and otherwise "".
std::string UnsupportedQuantization(const ConfigFields& top);

}  // namespace sfi
