#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// A factor on a query, beside 1 / sqrt(head_dim). Ministral 3's grows with the position, so that attention stays sharp
// in a long context.
struct QueryScaling {
  float beta = 0;
  int32_t period = 1;

  bool has_effect() const { return beta != 0; }
  SFI_HOST_DEVICE float At(int32_t position) const {
    const int32_t whole_periods = position / period;
    return 1 + beta * logf(static_cast<float>(1 + whole_periods));
  }
};

}  // namespace sfi
