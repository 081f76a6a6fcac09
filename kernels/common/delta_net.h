#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/common/router.h"

// Gated DeltaNet, a recurrent mixer. Each value head has a state S of [key dimension][value dimension], and shares the
// query and key of one key head. For each token:
//
//   q, k, v = SiLU(a causal convolution of each channel); q and k get length 1, and q is divided by the root of its
//   size S = decay * S;  S += beta * k (v - k S) output = RMSNorm(q S) * SiLU(z)
//
// A draft cannot be taken out of S again. So a decode row leaves S alone and keeps its tokens' inputs, and the slot's
// next row first folds those that have stood into S. A prefill chunk is folded at once.
namespace sfi {

inline constexpr int32_t kDeltaHeadDim = 128;  // of keys and of values
inline constexpr int32_t kConvolutionTaps = 4;
inline constexpr int32_t kDeltaParts = 3;  // the query, the key and the value
inline constexpr float kUnitLengthEpsilon = 1e-6F;
inline constexpr float kDeltaQueryScale = 0.088388348F;

// A token's projection is [queries, keys, values, z]. Its gates are [b, a], with one of each for a value head.
struct DeltaShape {
  int32_t key_heads = 0;
  int32_t value_heads = 0;  // a multiple of key_heads; zero in a model without such layers

  SFI_HOST_DEVICE constexpr int32_t key_width() const { return key_heads * kDeltaHeadDim; }
  SFI_HOST_DEVICE constexpr int32_t value_width() const { return value_heads * kDeltaHeadDim; }
  SFI_HOST_DEVICE constexpr int32_t projection_width() const { return 2 * key_width() + 2 * value_width(); }
  // Where a value head's query, key, value or z begins in the projection, for `part` from 0 to 3.
  SFI_HOST_DEVICE constexpr int32_t Channel(int32_t part, int32_t head) const {
    if (part < 2) return part * key_width() + head / (value_heads / key_heads) * kDeltaHeadDim;
    return 2 * key_width() + (part - 2) * value_width() + head * kDeltaHeadDim;
  }
};

struct DeltaGates {
  float beta;  // no defaults, so that it can be in shared memory
  float log_decay;

  // `log_rate` and `bias` are the head's A_log and dt_bias.
  SFI_HOST_DEVICE static DeltaGates Of(float b, float a, float log_rate, float bias) {
    const float x = a + bias;
    const float softplus = x > 20 ? x : log1pf(expf(x));
    return {Sigmoid(b), -expf(log_rate) * softplus};
  }
};

}  // namespace sfi
