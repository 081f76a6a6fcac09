#include "worker/grammar/time_limit.h"

#include <cstdint>
#include <ctime>

namespace sfi {
namespace {

constexpr uint32_t kChecksPerReading = 1024;  // reading this clock is a system call

thread_local const ParserTimeLimit* current_limit = nullptr;
thread_local uint32_t checks = 0;

double ThreadSeconds() {
  timespec now{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
  return static_cast<double>(now.tv_sec) + static_cast<double>(now.tv_nsec) * 1e-9;
}

}  // namespace

ParserTimeLimit::ParserTimeLimit(double seconds) : deadline_(ThreadSeconds() + seconds) { current_limit = this; }

ParserTimeLimit::~ParserTimeLimit() { current_limit = nullptr; }

double ParserTimeLimit::seconds_left() const { return deadline_ - ThreadSeconds(); }

}  // namespace sfi

namespace xgrammar {

// cmake/XGrammar.cmake has the parser call this for each state that it handles.
void CheckTimeLimit() {
  if (sfi::current_limit == nullptr || ++sfi::checks % sfi::kChecksPerReading != 0) return;
  if (sfi::current_limit->seconds_left() < 0) throw sfi::ParserTimeLimit::Passed();
}

}  // namespace xgrammar
