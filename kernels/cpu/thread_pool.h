#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace sfi {

// Runs the short parallel loops of a forward pass. The caller works too, and waits only for tasks that another thread
// has begun, so a thread that gets no core holds nobody up. Idle threads spin briefly, then sleep.
class ThreadPool {
 public:
  using Task = absl::FunctionRef<void(int32_t index)>;

  explicit ThreadPool(int32_t num_threads);  // the caller included
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int32_t size() const { return static_cast<int32_t>(helpers_.size()) + 1; }

  // Runs task(0) to task(count - 1), begun in that order. One thread calls this at a time, and not from a task.
  void ForEach(int32_t count, Task task);

 private:
  // Lets threads wait for a condition on sequentially consistent atomics. Waking costs nothing while all still spin.
  class Signal {
   public:
    void Await(absl::FunctionRef<bool()> condition);
    void Wake();

   private:
    std::atomic<int32_t> sleepers_ = 0;
    std::mutex mutex_;
    std::condition_variable changed_;
  };

  void RunUnclaimedTasks();

  // Read only by a thread that has claimed a task, and so while ForEach is waiting.
  const Task* task_ = nullptr;
  int32_t count_ = 0;

  alignas(64) std::atomic<int32_t> unclaimed_ = 0;  // below zero after failed claims
  alignas(64) std::atomic<int32_t> unfinished_ = 0;
  std::atomic<bool> stopping_ = false;
  Signal work_;
  Signal done_;
  std::vector<std::jthread> helpers_;
};

}  // namespace sfi
