#pragma once

#include <cstdint>

#include "worker/model/model_config.h"

// Rotary frequencies. Each is rounded to float at the steps where transformers rounds, because a position of 100,000
// turns the last bit of a frequency into a visible angle.
namespace sfi {

struct Llama3Scaling {
  double factor = 1;
  double low_frequency_factor = 1;
  double high_frequency_factor = 1;
  double original_context = 0;
};

struct YarnScaling {
  double factor = 1;
  double original_context = 0;
  double beta_fast = 0;  // dimensions that turn more often than this over the original context are left alone
  double beta_slow = 0;  // those that turn less often are slowed by the whole factor
  bool truncate = true;
  double amplitude = 1;
};

// `dims` is the number of a head's dimensions that rotate.
RotaryEmbedding PlainRotary(int32_t dims, double theta);
RotaryEmbedding LinearRotary(int32_t dims, double theta, double factor);
// Only the first `share` of the pairs turn. Unlike partial rotary, it keeps the whole head's pairs and frequencies.
RotaryEmbedding ProportionalRotary(int32_t dims, double theta, double share, double factor);
RotaryEmbedding Llama3Rotary(int32_t dims, double theta, const Llama3Scaling& scaling);
RotaryEmbedding YarnRotary(int32_t dims, double theta, const YarnScaling& scaling);

}  // namespace sfi
