#pragma once

#include <map>
#include <string>

#include "absl/status/status.h"
#include "worker/model/model_weights.h"
#include "worker/model/safetensors.h"

namespace sfi {

// Points every tensor of the architecture at its stored bytes, after checking their type and shape. A stored tensor
// that is left over is an error. A projection of a quantised checkpoint is quantised if it is stored so, whatever the
// config exempts.
absl::Status BindTensors(const ModelConfig& config, const std::map<std::string, StoredTensor>& stored,
                         ModelWeights& weights);

}  // namespace sfi
