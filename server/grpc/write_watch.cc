#include "server/grpc/write_watch.h"

#include <grpc/grpc.h>

#include <vector>

namespace sfi {

WriteWatch::WriteWatch(std::chrono::duration<double> patience) : patience_(patience), thread_([this] { Watch(); }) {}

WriteWatch::~WriteWatch() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_signal_.notify_one();
  thread_.join();
}

void WriteWatch::Writing(grpc_call* call) {
  const std::lock_guard lock(mutex_);
  began_[call] = Clock::now();
}

void WriteWatch::Forget(grpc_call* call) {
  const std::lock_guard lock(mutex_);
  began_.erase(call);
}

void WriteWatch::Watch() {
  std::unique_lock lock(mutex_);
  while (!stop_signal_.wait_for(lock, std::chrono::milliseconds(500), [this] { return stopping_; })) {
    std::vector<grpc_call*> stalled;
    for (const auto& [call, began] : began_) {
      if (Clock::now() - began < patience_) continue;
      grpc_call_ref(call);
      stalled.push_back(call);
    }
    lock.unlock();  // cancelling may run the call's reactions on this thread
    for (grpc_call* call : stalled) {
      grpc_call_cancel_with_status(call, GRPC_STATUS_RESOURCE_EXHAUSTED,
                                   "the client reads too slowly: it has taken nothing for --idle-timeout", nullptr);
      grpc_call_unref(call);
    }
    lock.lock();
  }
}

}  // namespace sfi
