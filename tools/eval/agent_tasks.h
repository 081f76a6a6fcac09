#pragma once

#include <cstdint>

#include "tools/eval/tasks.h"
#include "tools/eval/writer.h"

// The tasks for models of about 3B parameters: the target stands among its like, and the model writes the whole reply.
namespace sfi::eval {

// The percentage of the document that comes before a target. It keeps the target out of the sink and the window.
inline constexpr int32_t kLeastDepth = 10;
inline constexpr int32_t kMostDepth = 80;

inline int32_t TargetDepth(const Recipe& recipe) {
  return kLeastDepth + Writer(recipe, kLayoutStream).Below(kMostDepth - kLeastDepth + 1);
}

// For these two, a unit is a line of code around the target function.
Script CodeEdit(const Recipe& recipe);
Script CodeReview(const Recipe& recipe);

// A unit is one record in a tool's results.
Script ToolArguments(const Recipe& recipe);

// Each asks about several entries of one form. The first units are the entries, and the rest is filler between them.
Script JsonFields(const Recipe& recipe);
Script ChineseLookup(const Recipe& recipe);
Script Paraphrase(const Recipe& recipe);
Script Thinking(const Recipe& recipe);

}  // namespace sfi::eval
