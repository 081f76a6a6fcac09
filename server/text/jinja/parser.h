#pragma once

#include <string_view>

#include "absl/status/statusor.h"
#include "server/text/jinja/syntax.h"

namespace sfi::jinja {

// A tag, filter, test, method or function that is not supported is an error here, with its name and line.
absl::StatusOr<Block> Parse(std::string_view source);

}  // namespace sfi::jinja
