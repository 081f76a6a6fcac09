#include "server/core/task_queue.h"

#include <algorithm>
#include <utility>

namespace sfi {

TaskQueue::TaskQueue(int32_t num_threads, int32_t spare_threads) : most_in_a_lane_(num_threads - spare_threads) {
  for (int32_t i = 0; i < num_threads; ++i) threads_.emplace_back([this] { Work(); });
}

TaskQueue::~TaskQueue() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  changed_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void TaskQueue::Post(std::function<void()> task, uint64_t lane) {
  const std::lock_guard lock(mutex_);
  auto found = std::ranges::find(lanes_, lane, &Lane::id);
  if (found == lanes_.end()) found = lanes_.insert(found, {.id = lane});
  found->tasks.push_back(std::move(task));
  changed_.notify_one();
}

void TaskQueue::Work() {
  std::unique_lock lock(mutex_);
  while (true) {
    const auto lane = NextLane();
    if (lane == lanes_.end()) {
      if (ending_) return;  // what a full lane still has is left to its threads
      changed_.wait(lock);
      continue;
    }
    std::function<void()> task = std::move(lane->tasks.front());
    lane->tasks.pop_front();
    ++lane->running;
    lanes_.splice(lanes_.end(), lanes_, lane);
    lock.unlock();
    std::exchange(task, nullptr)();  // so that what it holds is freed outside the lock
    lock.lock();
    if (--lane->running == 0 && lane->tasks.empty()) lanes_.erase(lane);
  }
}

TaskQueue::Lanes::iterator TaskQueue::NextLane() {
  auto best = lanes_.end();
  for (auto lane = lanes_.begin(); lane != lanes_.end(); ++lane) {
    const int32_t to_beat = best == lanes_.end() ? most_in_a_lane_ : best->running;
    if (!lane->tasks.empty() && lane->running < to_beat) best = lane;
  }
  return best;
}

}  // namespace sfi
