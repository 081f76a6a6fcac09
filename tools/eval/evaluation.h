#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "tools/eval/plan.h"
#include "tools/eval/report.h"

namespace sfi::eval {

// Runs every case under dense and every policy, on one worker that it starts and stops. `report` grows as cases end.
// `save` is called within a second or so of that, and its error ends the run. `on_progress` gets a line every few
// seconds.
absl::Status Evaluate(const Plan& plan, Report& report, const std::function<void(const std::string&)>& on_progress,
                      const std::function<absl::Status()>& save);

}  // namespace sfi::eval
