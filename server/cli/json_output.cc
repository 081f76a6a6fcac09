#include "server/cli/json_output.h"

#include <cerrno>
#include <fstream>
#include <system_error>
#include <utility>

#include "absl/strings/str_cat.h"

namespace sfi {
namespace {

absl::Status Write(const std::string& path, const std::string& text, std::ios::openmode mode) {
  if (path.empty()) return absl::OkStatus();
  if (std::ofstream file(path, mode); file << text << std::flush) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("--json: cannot write ", path, ": ", std::generic_category().message(errno)));
}

}  // namespace

Option JsonOutputOption(std::string help, std::string& path) {
  Option option = TextOption("json", "FILE", std::move(help), path);
  option.overwrites_file = true;
  return option;
}

absl::Status TryJsonOutput(const std::string& path) { return Write(path, "", std::ios::app); }

absl::Status WriteJsonOutput(const std::string& path, const std::string& json) {
  return Write(path, json, std::ios::trunc);
}

}  // namespace sfi
