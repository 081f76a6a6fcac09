#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// Of an MLP's gate. Only SiLU is fused into the products.
enum class Activation : uint8_t { kSilu, kGelu };

// The approximation by tanh.
SFI_HOST_DEVICE inline float Gelu(float x) {
  return 0.5F * x * (1 + tanhf(0.7978845608F * (x + 0.044715F * x * x * x)));
}

}  // namespace sfi
