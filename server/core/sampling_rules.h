#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kernels/common/sampling.h"
#include "server/core/request.h"

namespace sfi {

// `defaults` with the choices laid over them. A value out of range is INVALID_ARGUMENT, naming its field.
absl::StatusOr<SamplingParams> ResolveSampling(const SamplingChoices& choices, const SamplingParams& defaults);

// INVALID_ARGUMENT, naming `field`, unless low <= value <= high. NaN is in no range.
absl::Status CheckRange(const std::string& field, double value, double low, double high);

}  // namespace sfi
