#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/delta_net.h"

namespace sfi {

// What one value head keeps for a request.
struct DeltaHead {
  struct Input {
    std::array<float, size_t{kDeltaParts} * kDeltaHeadDim> channels{};  // before the convolution
    DeltaGates gates{};
  };

  // Without the inputs of drafts.
  static constexpr int64_t kBytes = sizeof(float) * kDeltaHeadDim * kDeltaHeadDim + kConvolutionTaps * sizeof(Input);

  std::vector<float> state = std::vector<float>(size_t{kDeltaHeadDim} * kDeltaHeadDim);
  // The last tokens that are in the state, for the convolution, and then those that are not folded yet.
  std::vector<Input> inputs = std::vector<Input>(kConvolutionTaps - 1);
};

// One row of a step.
struct DeltaRow {
  int32_t first_token = 0;
  int32_t num_tokens = 0;
  bool is_prefill = false;
  int32_t folded = 0;   // the kept tokens that have stood since the last row
  int32_t skipped = 0;  // the kept drafts that come before the row's own
};

struct DeltaLayer {
  DeltaShape shape;
  std::span<const float> convolution;  // [channel][tap]
  std::span<const float> log_rates;
  std::span<const float> decay_biases;
  std::span<const float> norm;
  float epsilon = 0;
  const float* projections = nullptr;  // [token][projection_width]
  const float* gates = nullptr;        // [token][b, a][value head]
  float* output = nullptr;             // [token][value_width]
};

// The recurrent form, for prefills too. Heads and rows may run on different threads.
void RunDeltaHead(const DeltaLayer& layer, const DeltaRow& row, int32_t head, DeltaHead& own);

}  // namespace sfi
