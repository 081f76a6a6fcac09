#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// How an MLP combines its gate with its up projection.
enum class Activation : uint8_t {
  kSilu,
  kGelu,     // not for experts
  kClamped,  // gpt-oss's, only for experts. These also have biases, and each gate's row is followed by its partner's.
};

inline constexpr float kGateLimit = 7;

// NaN stays NaN.
SFI_HOST_DEVICE inline float ClampedGate(float gate, float up) {
  gate = gate > kGateLimit ? kGateLimit : gate;
  up = fabsf(up) > kGateLimit ? copysignf(kGateLimit, up) : up;
  return (up + 1) * gate / (1 + expf(-1.702F * gate));
}

// The approximation by tanh.
SFI_HOST_DEVICE inline float Gelu(float x) {
  return 0.5F * x * (1 + tanhf(0.7978845608F * (x + 0.044715F * x * x * x)));
}

}  // namespace sfi
