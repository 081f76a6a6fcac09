#pragma once

#include <string>

namespace sfi::eval {

enum class Matching {
  kExact,  // the answer's bytes
  kWords,  // its whole words and punctuation in order, however they are spaced, wrapped, quoted or escaped
  kLine,   // its parts between spaces, in order on one line and in either case, with anything between them
};

bool HoldsAnswer(const std::string& output, const std::string& answer, Matching matching);

// What follows the reasoning in `text`: nothing if that never ends, and all of it if there is none.
std::string AfterReasoning(const std::string& text);

}  // namespace sfi::eval
