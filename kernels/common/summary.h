#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

// The summary: one token that stands for all the candidates that a selection left out. docs/algorithm.md defines it.
namespace sfi {

// It is made from a sample, since reading every candidate again would double a slow step's cost.
inline constexpr int32_t kSummarySamples = 256;
// With less over all its samples, dividing by it is unsafe, and the summary gets no attention.
inline constexpr float kLeastSummaryEvidence = 1e-30F;

SFI_HOST_DEVICE constexpr int32_t NumSummarySamples(int32_t candidates) { return Min(candidates, kSummarySamples); }

// One candidate from each of equal stretches. The golden ratio picks the place, which no period in the text can follow.
SFI_HOST_DEVICE constexpr int32_t SampledCandidate(int32_t sample, int32_t candidates) {
  const int64_t first = int64_t{sample} * candidates / NumSummarySamples(candidates);
  const int64_t end = int64_t{sample + 1} * candidates / NumSummarySamples(candidates);
  const uint32_t fraction = static_cast<uint32_t>(sample) * 0x9E3779B9U;
  return static_cast<int32_t>(first + ((end - first) * fraction >> 32));
}

// The sample whose stretch holds this candidate. Contexts are short enough for 32 bits.
SFI_HOST_DEVICE constexpr int32_t SampleAround(int32_t candidate, int32_t candidates) {
  const auto samples = static_cast<uint32_t>(NumSummarySamples(candidates));
  return static_cast<int32_t>((static_cast<uint32_t>(candidate) * samples + samples - 1) /
                              static_cast<uint32_t>(candidates));
}

SFI_HOST_DEVICE inline float EntropyTerm(float weight) { return weight > 0 ? -weight * logf(weight) : 0; }

// What is added to the summary's logit, given the entropy of the samples' weights.
SFI_HOST_DEVICE inline float SummaryBias(float entropy, int32_t candidates) {
  return entropy + logf(static_cast<float>(candidates) / static_cast<float>(NumSummarySamples(candidates)));
}

}  // namespace sfi
