#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "tools/eval/matching.h"

// The seeded tasks, as text. The same recipe gives the same text on every machine.
namespace sfi::eval {

struct Codebase;

struct Recipe {
  uint64_t seed = 0;
  int32_t units = 0;   // paragraphs, functions, records or lines of the document: at least kFewestUnits
  int32_t tokens = 0;  // of output, which must have room for all answers
  std::function<int32_t(const std::string&)> count_tokens;
  const Codebase* code = nullptr;  // borrowed; only tasks that read code need it
};

inline constexpr int32_t kFewestUnits = 4;

struct Script {
  // The user's and the assistant's, in turn. If the last is the assistant's, it is the reply, begun for the model.
  std::vector<std::string> turns;
  // What a right reply holds. If there are none, the only turn is plain text to go on with.
  std::vector<std::string> answers;
  std::string target;  // what is asked about, and where it stands; may be empty
  std::string tools;   // a JSON array in OpenAI's form; may be empty
  // The turns that are tool calls, each a JSON object with `name` and `arguments`. The turn after one is its result.
  std::set<size_t> calls;
};

// The most output of a case, unless the plan says.
inline constexpr int32_t kDefaultTokens = 200;
inline constexpr int32_t kAgentTokens = 600;
inline constexpr int32_t kThinkingTokens = 2048;

struct Task {
  const char* name;
  Script (*write)(const Recipe&);
  int32_t tokens = kDefaultTokens;
  // Exact for the easy tasks, whose replies are begun. In the others the model chooses the reply's form.
  Matching matching = Matching::kExact;
  bool is_default = false;
  bool reads_code = false;
  bool thinks = false;    // only what follows its reasoning is judged
  bool is_drift = false;  // one case, with a long output
};

std::span<const Task> Tasks();

}  // namespace sfi::eval
