#pragma once

#include <array>
#include <chrono>
#include <csignal>
#include <cstdint>

namespace sfi {

// Lets the main thread sleep until a stop signal or another thread wakes it. While it exists it handles SIGTERM and
// SIGINT, and ignores SIGPIPE. A process has one at a time.
class Wakeup {
 public:
  Wakeup();
  ~Wakeup();
  Wakeup(const Wakeup&) = delete;
  Wakeup& operator=(const Wakeup&) = delete;

  // May return early.
  void Sleep(std::chrono::milliseconds timeout) const;
  void Wake() const;
  int32_t stop_signals() const;  // received so far

 private:
  int event_;
  std::array<struct sigaction, 3> previous_{};
};

}  // namespace sfi
