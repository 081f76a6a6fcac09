#include "server/core/task_queue.h"

#include <utility>

namespace sfi {

TaskQueue::TaskQueue(int32_t num_threads) {
  for (int32_t i = 0; i < num_threads; ++i) {
    threads_.emplace_back([this] {
      while (const std::function<void()> task = Next()) task();
    });
  }
}

TaskQueue::~TaskQueue() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskQueue::Post(std::function<void()> task) {
  const std::lock_guard lock(mutex_);
  tasks_.push_back(std::move(task));
  changed_.notify_one();
}

std::function<void()> TaskQueue::Next() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return ending_ || !tasks_.empty(); });
  if (tasks_.empty()) return {};
  std::function<void()> task = std::move(tasks_.front());
  tasks_.pop_front();
  return task;
}

}  // namespace sfi
