#pragma once

#include <cstdint>

#include "common/worker_options.h"
#include "worker/model/model_weights.h"

namespace sfi {

// What weights take on a device. A GPU keeps quantised tensors packed, with 4 bytes for each scale. All else is held in
// bf16.
struct Footprint {
  int64_t held_bytes = 0;
  // What a decode step of one row reads: of the experts only as many as a token uses, and none of an untied embedding.
  int64_t step_bytes = 0;
};

// Of a whole model's weights, or of one rank's.
Footprint FootprintOf(const ModelConfig& config, const ModelWeights& weights, Device device);

// Summed over the `ranks` that share a whole model, so what they replicate counts for each.
Footprint FootprintOfRanks(const ModelConfig& config, const ModelWeights& weights, Device device, int32_t ranks);

}  // namespace sfi
