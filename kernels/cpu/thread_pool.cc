#include "kernels/cpu/thread_pool.h"

#include <hwy/cache_control.h>

#include <chrono>

namespace sfi {
namespace {

// Longer than the gaps between the loops of a step, and short enough to waste little of a shared core.
constexpr std::chrono::microseconds kSpinTime(100);

}  // namespace

void ThreadPool::Signal::Await(absl::FunctionRef<bool()> condition) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  while (std::chrono::steady_clock::now() < deadline) {
    if (condition()) return;
    hwy::Pause();
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  changed_.wait(lock, condition);
  --sleepers_;
}

void ThreadPool::Signal::Wake() {
  if (sleepers_ == 0) return;
  // A sleeper holds the lock from its last look at the condition until it waits.
  { const std::scoped_lock lock(mutex_); }
  changed_.notify_all();
}

ThreadPool::ThreadPool(int32_t num_threads) {
  for (int32_t i = 1; i < num_threads; ++i) {
    helpers_.emplace_back([this] {
      while (!stopping_) {
        RunUnclaimedTasks();
        work_.Await([this] { return unclaimed_ > 0 || stopping_; });
      }
    });
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  work_.Wake();
}

void ThreadPool::ForEach(int32_t count, Task task) {
  if (count <= 1 || helpers_.empty()) {
    for (int32_t index = 0; index < count; ++index) task(index);
    return;
  }
  task_ = &task;
  count_ = count;
  unfinished_ = count;
  unclaimed_ = count;
  work_.Wake();
  RunUnclaimedTasks();
  done_.Await([this] { return unfinished_ == 0; });
  task_ = nullptr;
}

void ThreadPool::RunUnclaimedTasks() {
  int32_t finished = 0;
  for (int32_t left = unclaimed_--; left > 0; left = unclaimed_--) {
    (*task_)(count_ - left);
    ++finished;
  }
  if (finished > 0 && (unfinished_ -= finished) == 0) done_.Wake();
}

}  // namespace sfi
