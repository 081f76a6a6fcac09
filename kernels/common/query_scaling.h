#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// Ministral 3's factor on a query, which grows with its position so that attention stays sharp in a long context.
struct QueryScaling {
  float beta = 0;  // zero in a model without it
  int32_t period = 1;

  SFI_HOST_DEVICE float At(int32_t position) const {
    const int32_t whole_periods = position / period;
    return 1 + beta * logf(static_cast<float>(1 + whole_periods));
  }
};

}  // namespace sfi
