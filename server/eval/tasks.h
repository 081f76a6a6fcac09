#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

// The seeded tasks, as text. The same recipe gives the same text on every machine.
namespace sfi::eval {

struct Recipe {
  uint64_t seed = 0;
  int32_t units = 0;   // paragraphs, functions or lines of the document: at least kFewestUnits
  int32_t tokens = 0;  // of output, which must have room for all answers
  std::function<int32_t(const std::string&)> count_tokens;
};

inline constexpr int32_t kFewestUnits = 4;

struct Script {
  // The user's and the assistant's, in turn. The last is the assistant's reply, begun for it so that a small model
  // keeps to the form. A single one is plain text to go on with.
  std::vector<std::string> turns;
  std::vector<std::string> answers;  // what a right reply holds; none if no reply is the right one
};

struct Task {
  const char* name;
  Script (*write)(const Recipe&);
  bool is_drift = false;  // one case, with a long output
};

std::span<const Task> Tasks();

}  // namespace sfi::eval
