#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// The first token of a rank's run of the vocabulary. Runs differ in length by at most one.
SFI_HOST_DEVICE constexpr int32_t FirstToken(int32_t vocab_size, int32_t rank, int32_t ranks) {
  return static_cast<int32_t>(int64_t{vocab_size} * rank / ranks);
}

}  // namespace sfi
