#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/worker_options.h"

namespace sfi {

struct DeviceChoice {
  Device device = Device::kCpu;
  std::string fallback_reason;  // why `auto` chose the CPU
};

// `gpus` is how many there are, or why there are none. Each rank of each CUDA worker needs one of its own.
absl::StatusOr<DeviceChoice> ChooseDevice(const WorkerOptions& options, const absl::StatusOr<int>& gpus);

}  // namespace sfi
