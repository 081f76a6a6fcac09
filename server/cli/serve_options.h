#pragma once

#include <string>
#include <vector>

#include "server/cli/command.h"
#include "server/core/server_options.h"
#include "server/hub/checkpoint.h"

namespace sfi {

struct ServeSettings {
  CheckpointRequest model;
  ServerOptions server;
  std::vector<std::string> flags_without_effect;
};

// `sfi serve` but for its `run`.
Command DescribeServe(ServeSettings& settings);

// Checks what no single option can, finds or downloads the model, and completes `settings.server`.
absl::Status PrepareToServe(ServeSettings& settings);

}  // namespace sfi
