#pragma once

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sfi {

inline constexpr char kPatternMark[] = "re:";

// The modules that a list in a quantization_config names. An entry is a run of the dotted parts of a module's name,
// such as "down_proj" or "model.layers.3", or kPatternMark and a regular expression that matches the name's start.
// For one thread.
class ModuleSet {
 public:
  static absl::StatusOr<ModuleSet> Of(const std::vector<std::string>& entries);

  bool Contains(std::string_view module) const;

 private:
  std::set<std::string, std::less<>> names_;
  std::vector<std::function<bool(std::string_view)>> patterns_;
};

}  // namespace sfi
