#pragma once

#include <cmath>

#include "kernels/common/host_device.h"

namespace sfi {

// Bends a logit so that it stays within plus and minus `cap`. Infinity stays, so that its row is still seen to fail.
SFI_HOST_DEVICE inline float SoftCap(float logit, float cap) {
  return fabsf(logit) == INFINITY ? logit : cap * tanhf(logit / cap);
}

}  // namespace sfi
