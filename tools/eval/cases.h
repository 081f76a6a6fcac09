#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/core/served_model.h"
#include "tools/eval/codebase.h"
#include "tools/eval/matching.h"
#include "tools/eval/tasks.h"

namespace sfi::eval {

// One prompt, ready for the worker.
struct Case {
  std::string task;
  std::string name;  // such as "lookup 3" or "prompts.jsonl:7"
  std::vector<int32_t> prompt;
  int32_t max_tokens = 0;
  std::vector<std::string> answers;
  Matching matching = Matching::kExact;
  bool thinks = false;
  std::string target;
  float temperature = 0;
  int32_t min_tokens = 0;
  uint64_t seed = 0;
};

// Leaves out the files that spell one of the model's special tokens, which would break the prompt's turns.
absl::StatusOr<Codebase> CodebaseFor(const Tokenizer& tokenizer, const std::vector<SourceFile>& files);

// Case `index` of `task`, with the longest document that keeps its prompt within `length` tokens. `code` may be null
// unless the task reads code.
absl::StatusOr<Case> GenerateCase(const ServedModel& model, const Task& task, const Codebase* code, int32_t seed,
                                  int32_t index, int32_t length, int32_t max_tokens);

// A case for each line of `text`, which came from the file `path`. Errors name the line.
absl::StatusOr<std::vector<Case>> ParsePromptFile(const ServedModel& model, const std::string& path,
                                                  const std::string& text, int32_t max_tokens, int32_t seed);

}  // namespace sfi::eval
