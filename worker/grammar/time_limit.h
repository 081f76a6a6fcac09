#pragma once

#include <exception>

namespace sfi {

// While it lives, xgrammar's parser throws Passed on this thread once the thread has computed for `seconds`. A matcher
// that has thrown must not be used again.
class ParserTimeLimit {
 public:
  struct Passed : std::exception {};

  explicit ParserTimeLimit(double seconds);
  ~ParserTimeLimit();
  ParserTimeLimit(const ParserTimeLimit&) = delete;
  ParserTimeLimit& operator=(const ParserTimeLimit&) = delete;

  double seconds_left() const;

 private:
  double deadline_;  // on the thread's processor clock
};

}  // namespace sfi
