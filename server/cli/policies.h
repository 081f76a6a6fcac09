#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/core/server_options.h"

namespace sfi {

// Adds the policies of the `policies` key, given as a JSON object, to the built-in ones in `policies`.
absl::Status AddPolicies(const std::string& json, NamedPolicies& policies);

// The error lists the names that there are.
absl::StatusOr<Policy> FindPolicy(const NamedPolicies& policies, const std::string& name);

}  // namespace sfi
