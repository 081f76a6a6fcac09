#pragma once

#include <string>
#include <vector>

#include "worker/model/config_fields.h"
#include "worker/model/model_config.h"

namespace sfi {

// Everything that a config.json asks for and the executors lack, apart from its architecture. It goes by the keys that
// transformers' configs share, so it also reads families that have no description here. It only explains a refusal:
// DescribeModel and CheckComputable decide, and stop at the first cause. `family_layer` is Family::layer, if it has
// one.
std::vector<std::string> MissingFeatures(const ConfigFields& top, const LayerSpec& family_layer);

}  // namespace sfi
