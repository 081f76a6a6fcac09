#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <unordered_map>

struct grpc_call;

namespace sfi {

// Ends the calls whose clients have stopped reading, which would otherwise keep their places in the queue for ever.
class WriteWatch {
 public:
  explicit WriteWatch(std::chrono::duration<double> patience);
  ~WriteWatch();
  WriteWatch(const WriteWatch&) = delete;
  WriteWatch& operator=(const WriteWatch&) = delete;

  // From any thread. A call must be forgotten before it is destroyed.
  void Writing(grpc_call* call);
  void Forget(grpc_call* call);

 private:
  using Clock = std::chrono::steady_clock;

  void Watch();

  const std::chrono::duration<double> patience_;
  std::mutex mutex_;
  std::condition_variable stop_signal_;
  bool stopping_ = false;
  std::unordered_map<grpc_call*, Clock::time_point> began_;
  std::thread thread_;
};

}  // namespace sfi
