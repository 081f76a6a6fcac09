#include "kernels/cpu/delta_net.h"

#include <algorithm>
#include <cmath>

#include "base/check.h"
#include "kernels/cpu/vector_math.h"

namespace sfi {
namespace {

using Vector = std::array<float, kDeltaHeadDim>;
constexpr int32_t kTail = kConvolutionTaps - 1;

DeltaHead::Input InputOf(const DeltaLayer& layer, int64_t token, int32_t head) {
  const DeltaShape& shape = layer.shape;
  const float* gates = layer.gates + token * 2 * shape.value_heads + head;
  DeltaHead::Input input{
      .gates = DeltaGates::Of(gates[0], gates[shape.value_heads], layer.log_rates[head], layer.decay_biases[head])};
  for (int32_t part = 0; part < kDeltaParts; ++part) {
    std::copy_n(layer.projections + token * shape.projection_width() + shape.Channel(part, head), kDeltaHeadDim,
                &input.channels[int64_t{part} * kDeltaHeadDim]);
  }
  return input;
}

// `window` has an input for each tap, and ends with the token's own.
Vector Activate(const DeltaLayer& layer, int32_t head, int32_t part, std::span<const DeltaHead::Input> window) {
  Vector values{};
  const float* taps = &layer.convolution[int64_t{layer.shape.Channel(part, head)} * kConvolutionTaps];
  for (int32_t i = 0; i < kDeltaHeadDim; ++i) {
    float sum = 0;
    for (const DeltaHead::Input& input : window) sum += *taps++ * input.channels[part * kDeltaHeadDim + i];
    values[i] = sum * Sigmoid(sum);
  }
  if (part == 2) return values;
  const float scale = (part == 0 ? kDeltaQueryScale : 1) / std::sqrt(SumOfSquares(values) + kUnitLengthEpsilon);
  for (float& value : values) value *= scale;
  return values;
}

Vector Read(std::span<const float> state, const Vector& key) {
  Vector sums{};
  for (size_t i = 0; i < key.size(); ++i)
    AddScaled(state.subspan(i * kDeltaHeadDim, kDeltaHeadDim), key[i], sums.data());
  return sums;
}

void Update(const DeltaLayer& layer, int32_t head, std::span<const DeltaHead::Input> window, std::span<float> state) {
  const Vector key = Activate(layer, head, 1, window);
  Vector change = Activate(layer, head, 2, window);
  const Vector known = Read(state, key);
  const DeltaGates gates = window.back().gates;
  const float decay = std::exp(gates.log_decay);
  for (size_t j = 0; j < change.size(); ++j) change[j] = gates.beta * (change[j] - decay * known[j]);
  for (size_t i = 0; i < key.size(); ++i) {
    float* row = &state[i * kDeltaHeadDim];
    for (size_t j = 0; j < change.size(); ++j) row[j] = decay * row[j] + key[i] * change[j];
  }
}

void WriteOutput(const DeltaLayer& layer, int64_t token, int32_t head, const Vector& read) {
  const DeltaShape& shape = layer.shape;
  float* output = layer.output + token * shape.value_width() + int64_t{head} * kDeltaHeadDim;
  const float* z = layer.projections + token * shape.projection_width() + shape.Channel(3, head);
  RmsNorm(read, layer.norm.data(), layer.epsilon, output);
  for (int32_t j = 0; j < kDeltaHeadDim; ++j) output[j] *= z[j] * Sigmoid(z[j]);
}

}  // namespace

void RunDeltaHead(const DeltaLayer& layer, const DeltaRow& row, int32_t head, DeltaHead& own) {
  std::vector<DeltaHead::Input>& inputs = own.inputs;
  SFI_CHECK(kTail + row.folded + row.skipped <= std::ssize(inputs));
  const auto window = [&inputs](int32_t index) { return std::span(inputs).subspan(index, kConvolutionTaps); };
  for (int32_t i = 0; i < row.folded; ++i) Update(layer, head, window(i), own.state);
  inputs.erase(inputs.begin(), inputs.begin() + row.folded);
  inputs.resize(kTail + row.skipped);

  std::vector<float> tentative = row.is_prefill ? std::vector<float>() : own.state;
  const std::span<float> state = row.is_prefill ? own.state : tentative;
  for (int32_t i = 0; i < row.skipped; ++i) Update(layer, head, window(i), state);
  for (int32_t token = row.first_token; token < row.first_token + row.num_tokens; ++token) {
    inputs.push_back(InputOf(layer, token, head));
    const auto last = std::span(inputs).last(kConvolutionTaps);
    Update(layer, head, last, state);
    WriteOutput(layer, token, head, Read(state, Activate(layer, head, 0, last)));
    if (row.is_prefill) inputs.erase(inputs.begin());
  }
}

}  // namespace sfi
