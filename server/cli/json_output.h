#pragma once

#include <string>

#include "absl/status/status.h"
#include "server/cli/option.h"

// The file of --json. An empty path stands for none.
namespace sfi {

Option JsonOutputOption(std::string help, std::string& path);

// Shows a bad path before minutes of work, and keeps what the file holds.
absl::Status TryJsonOutput(const std::string& path);

absl::Status WriteJsonOutput(const std::string& path, const std::string& json);

}  // namespace sfi
