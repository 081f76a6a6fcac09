#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "server/text/jinja/limits.h"

namespace sfi::jinja {

// Runs `work`, and returns its result or the Error that it threw.
template <typename Work>
auto CatchErrors(Work work) -> absl::StatusOr<decltype(work())> {
  try {
    return work();
  } catch (const Error& error) {
    const bool has_line = error.line > 0 && error.cause != Error::Cause::kRaised;
    const std::string message = (has_line ? "line " + std::to_string(error.line) + ": " : "") + error.what();
    return error.cause == Error::Cause::kLimit ? absl::ResourceExhaustedError(message)
                                               : absl::InvalidArgumentError(message);
  }
}

}  // namespace sfi::jinja
