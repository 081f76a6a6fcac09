#pragma once

#include <span>

namespace sfi {

float Dot(std::span<const float> values, const float* others);
inline float SumOfSquares(std::span<const float> values) { return Dot(values, values.data()); }

// `out` may be `in`.
void RmsNorm(std::span<const float> in, const float* weights, float epsilon, float* out);

inline void Scale(std::span<float> values, float factor) {
  for (float& value : values) value *= factor;
}

// Adds `factor` times `values` to `sums`.
void AddScaled(std::span<const float> values, float factor, float* sums);

// ln of the sum of e^value. NaN if any value is not finite.
double LogSumExp(std::span<const float> values);

// Adds the square root of the softmax of `logits` to `sums`.
void AddRootOfSoftmax(std::span<const float> logits, float* sums);

}  // namespace sfi
