#pragma once

#include <map>
#include <optional>
#include <string>

#include "tools/eval/figures.h"
#include "tools/eval/plan.h"

namespace sfi::eval {

struct Report {
  WorkerLimits limits;
  size_t planned_cases = 0;
  std::optional<std::string> code_checksum;  // if a task reads code
  std::map<size_t, CaseResult> cases;        // those that have run, by their place in the plan
};

// Both need a report with a case.
std::string FormatTable(const Plan& plan, const Report& report);
std::string FormatJson(const Plan& plan, const Report& report);

}  // namespace sfi::eval
