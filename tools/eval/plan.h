#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "common/worker_options.h"
#include "kernels/common/policy.h"
#include "tools/code/source_files.h"
#include "tools/eval/tasks.h"

namespace sfi::eval {

// The first two rows of every report. The policies follow.
inline constexpr const char* kDenseRow = "dense";
inline constexpr const char* kNoiseFloorRow = "noise floor";  // no policy's name has a space

inline constexpr const char* kAllTasks = "all";  // the rows that add up every case

struct Plan {
  std::string model;  // as the report names it
  WorkerOptions worker;
  std::vector<std::pair<std::string, Policy>> policies;
  std::vector<const Task*> tasks;
  int32_t length = 7400;
  int32_t cases = 8;
  std::optional<int32_t> tokens;
  int32_t drift_tokens = 2000;
  int32_t seed = 1;
  int32_t budget = 0;  // to which `policies` have been resized; zero if they have not
  bool teacher_forcing = true;
  double time_limit = 0;     // seconds after which no case begins; zero for none
  std::string prompts_path;  // empty without a file of the user's
  std::string prompts_text;
  std::string code_folder;       // empty for the project's own code
  std::vector<SourceFile> code;  // empty unless a task reads code
};

}  // namespace sfi::eval
