#pragma once

#include <chrono>
#include <thread>

namespace sfi {

// Paces the attempts at something that may fail for a moment.
class Retry {
 public:
  // After a failure: waits and returns true, or returns false if it is time to give up.
  bool Again() {
    if (++failures_ == kAttempts) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(125 << failures_));
    return true;
  }

  void MadeProgress() { failures_ = 0; }

 private:
  static constexpr int kAttempts = 4;

  int failures_ = 0;
};

}  // namespace sfi
