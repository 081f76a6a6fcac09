#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "worker/step/block_copy.h"

namespace sfi {

// The copies of pages between the device and the host, from their queueing until the Executor has finished them. Until
// then no step may use a transfer's device page.
class TransferQueue {
 public:
  explicit TransferQueue(int32_t device_pages) : last_transfers_(device_pages) {}

  void Add(const BlockCopy& copy) {
    last_transfers_[(copy.from.store == Store::kDevicePages ? copy.from : copy.to).index] = ++added_;
    unsent_.push_back(copy);
  }
  // Those since the last call, for StepPlan::transfers.
  std::vector<BlockCopy> Take() { return std::exchange(unsent_, {}); }
  void SetFinished(int64_t count) { finished_ = count; }

  bool idle() const { return finished_ == added_; }
  bool IsPending(int64_t count) const { return count > finished_; }
  // How many transfers must finish before a step uses these device pages. Zero if they have.
  int64_t AwaitedBy(std::span<const int32_t> pages) const {
    if (idle()) return 0;
    int64_t last = 0;
    for (const int32_t page : pages) last = std::max(last, last_transfers_[page]);
    return IsPending(last) ? last : 0;
  }

 private:
  std::vector<int64_t> last_transfers_;  // by device page: the number of its latest, counted from 1
  std::vector<BlockCopy> unsent_;
  int64_t added_ = 0;
  int64_t finished_ = 0;
};

}  // namespace sfi
