#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

inline constexpr int32_t kMaxTopLogprobs = 20;
inline constexpr int32_t kMaxLogitBiases = 1024;
inline constexpr int32_t kMaxStopTokens = 256;

// A mask allows token t if bit t % 32 of its word t / 32 is set.
SFI_HOST_DEVICE constexpr int32_t MaskWords(int32_t vocab_size) { return (vocab_size + 31) / 32; }
SFI_HOST_DEVICE constexpr bool MaskAllows(const uint32_t* mask, int32_t token) {
  return (mask[token / 32] >> (token % 32) & 1U) != 0;
}

// Applied in this order: bias, the mask, the ban on stop tokens, penalties, temperature, min-p, top-k, top-p. Tokens
// tied with the last one that a filter keeps are kept too. Logprobs are those of the model's logits, before all of it.
struct SamplingParams {
  float temperature = 1.0F;  // 0 is greedy, with ties to the lower id
  int32_t top_k = 0;         // 0 keeps all
  float top_p = 1.0F;
  float min_p = 0.0F;
  float repetition_penalty = 1.0F;  // on tokens of the prompt and the output
  float presence_penalty = 0.0F;    // on tokens of the output
  float frequency_penalty = 0.0F;   // on tokens of the output
  int32_t min_tokens = 0;           // stop tokens are banned until the output is this long
  int32_t top_logprobs = 0;
  uint64_t seed = 0;
  // For benchmarks with random weights: the chance that a draft of a forced token stands. Negative leaves it to the
  // model.
  float forced_acceptance = -1.0F;

  SFI_HOST_DEVICE constexpr bool HasPenalties() const {
    return repetition_penalty != 1.0F || presence_penalty != 0.0F || frequency_penalty != 0.0F;
  }
  bool operator==(const SamplingParams&) const = default;
};

struct LogitBias {
  int32_t token = 0;
  float bias = 0;
  bool operator==(const LogitBias&) const = default;
};

struct TokenLogprob {
  int32_t token = 0;
  float logprob = 0;
  bool operator==(const TokenLogprob&) const = default;
};

SFI_HOST_DEVICE inline float Penalise(float logit, const SamplingParams& params, bool in_prompt, int32_t output_count) {
  if (in_prompt || output_count > 0) {
    logit = logit > 0 ? logit / params.repetition_penalty : logit * params.repetition_penalty;
  }
  if (output_count > 0) logit -= params.presence_penalty + params.frequency_penalty * static_cast<float>(output_count);
  return logit;
}

// A bijection in which each input bit reaches every output bit (SplitMix64's constants).
SFI_HOST_DEVICE constexpr uint64_t MixBits(uint64_t bits) {
  bits = (bits ^ (bits >> 30U)) * 0xBF58476D1CE4E5B9ULL;
  bits = (bits ^ (bits >> 27U)) * 0x94D049BB133111EBULL;
  return bits ^ (bits >> 31U);
}

// Element `counter` of the random sequence that `key` names.
SFI_HOST_DEVICE constexpr uint64_t RandomBits(uint64_t key, uint64_t counter) {
  return MixBits(key + (counter + 1) * 0x9E3779B97F4A7C15ULL);
}

// `position` is the index that the sampled token will have in the sequence, prompt included.
SFI_HOST_DEVICE constexpr uint64_t NoiseKey(uint64_t seed, int32_t position) {
  return RandomBits(MixBits(seed), static_cast<uint64_t>(position));
}

// The token with the largest logit / temperature + GumbelNoise is a sample of the softmax.
SFI_HOST_DEVICE inline float GumbelNoise(uint64_t noise_key, int32_t token) {
  // Winners come from uniforms near 1, where floats are coarse. So draw the distance from 1, which has all its digits.
  const auto bits = static_cast<uint32_t>(RandomBits(noise_key, static_cast<uint64_t>(token)) >> 32U);
  const float distance = Min((static_cast<float>(bits) + 0.5F) * 0x1p-32F, 1.0F - 0x1p-24F);
  return -logf(-log1pf(-distance));
}

}  // namespace sfi
