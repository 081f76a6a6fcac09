#pragma once

#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "server/cli/option.h"

namespace sfi {

// What was given for one option.
struct GivenValue {
  Option::Values values;
  std::string origin;  // for errors: "--port", or "sfi.yaml:3: port"
};

using GivenValues = std::map<std::string, GivenValue>;  // by Option::name

// Reads a YAML mapping whose keys are the options' names, with hyphens or underscores. Nothing is set yet.
absl::StatusOr<GivenValues> ReadConfigFile(const std::string& path, const Options& options);

}  // namespace sfi
