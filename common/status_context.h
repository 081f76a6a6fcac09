#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace sfi {

// `status`, with "`place`: " before its message. OK stays OK.
inline absl::Status At(const std::string& place, const absl::Status& status) {
  return status.ok() ? status : absl::Status(status.code(), absl::StrCat(place, ": ", status.message()));
}

}  // namespace sfi
