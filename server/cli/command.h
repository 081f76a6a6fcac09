#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/cli/option.h"

namespace sfi {

// A subcommand of `sfi`. The options' targets must outlive it: `run` usually holds them in a shared_ptr.
struct Command {
  std::string name;  // one word or two
  std::string description;
  Options options;                 // at most one is positional
  bool reads_config_file = false;  // adds --config, and a --no- form of each switch
  std::function<absl::Status()> run;
};

// Sets the options of the command that `arguments` name, from flags, the file and the environment in that order of
// precedence, and returns the command. Returns null after it has printed what --help or --version ask for.
absl::StatusOr<const Command*> ParseCommandLine(std::span<const Command> commands, std::vector<std::string> arguments);

}  // namespace sfi
