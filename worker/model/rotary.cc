#include "worker/model/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sfi {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

float PositionsPerRadian(int32_t pair, int32_t dims, double theta) {
  return std::pow(static_cast<float>(theta), static_cast<float>(2 * pair) / static_cast<float>(dims));
}

}  // namespace

RotaryEmbedding PlainRotary(int32_t dims, double theta) {
  RotaryEmbedding rotary;
  for (int32_t pair = 0; pair < dims / 2; ++pair) {
    rotary.inverse_frequencies.push_back(1.0F / PositionsPerRadian(pair, dims, theta));
  }
  return rotary;
}

RotaryEmbedding LinearRotary(int32_t dims, double theta, double factor) {
  RotaryEmbedding rotary = PlainRotary(dims, theta);
  for (float& frequency : rotary.inverse_frequencies) frequency /= static_cast<float>(factor);
  return rotary;
}

RotaryEmbedding ProportionalRotary(int32_t dims, double theta, double share, double factor) {
  RotaryEmbedding rotary = LinearRotary(dims, theta, factor);
  std::vector<float>& frequencies = rotary.inverse_frequencies;
  std::fill(frequencies.begin() + static_cast<int32_t>(share * dims / 2), frequencies.end(), 0.0F);
  return rotary;
}

RotaryEmbedding Llama3Rotary(int32_t dims, double theta, const Llama3Scaling& scaling) {
  const auto factor = static_cast<float>(scaling.factor);
  const auto longest_kept = static_cast<float>(scaling.original_context / scaling.high_frequency_factor);
  const auto shortest_scaled = static_cast<float>(scaling.original_context / scaling.low_frequency_factor);
  RotaryEmbedding rotary = PlainRotary(dims, theta);
  for (float& frequency : rotary.inverse_frequencies) {
    const float wavelength = 1.0F / frequency * static_cast<float>(kTurn);
    if (wavelength > shortest_scaled) {
      frequency /= factor;
    } else if (wavelength >= longest_kept) {
      const float turns = 1.0F / wavelength * static_cast<float>(scaling.original_context);
      const float kept = (turns - static_cast<float>(scaling.low_frequency_factor)) /
                         static_cast<float>(scaling.high_frequency_factor - scaling.low_frequency_factor);
      frequency = (1 - kept) * frequency / factor + kept * frequency;
    }
  }
  return rotary;
}

RotaryEmbedding YarnRotary(int32_t dims, double theta, const YarnScaling& scaling) {
  const auto pair_that_turns = [&](double turns) {
    return dims * std::log(scaling.original_context / (turns * kTurn)) / (2 * std::log(theta));
  };
  double low = pair_that_turns(scaling.beta_fast);
  double high = pair_that_turns(scaling.beta_slow);
  if (scaling.truncate) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, dims - 1.0);
  if (low == high) high += 0.001;

  RotaryEmbedding rotary{.amplitude = static_cast<float>(scaling.amplitude)};
  for (int32_t pair = 0; pair < dims / 2; ++pair) {
    const float period = PositionsPerRadian(pair, dims, theta);
    const float ramp = (static_cast<float>(pair) - static_cast<float>(low)) / static_cast<float>(high - low);
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    rotary.inverse_frequencies.push_back(1.0F / (static_cast<float>(scaling.factor) * period) * (1 - kept) +
                                         1.0F / period * kept);
  }
  return rotary;
}

}  // namespace sfi
