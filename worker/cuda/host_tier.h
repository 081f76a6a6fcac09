#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "worker/cuda/pinned_pages.h"
#include "worker/cuda/transfer_batch.h"

namespace sfi::cuda {

// Device memory through which pages pass: kBuffers buffers of `pages` each.
struct TransferStaging {
  static constexpr int kBuffers = 4;

  static TransferStaging Allocate(int64_t page_bytes, DeviceArena& memory);

  std::byte* data = nullptr;
  int32_t pages = 0;
};

// Makes one rank's StepPlan::transfers beside its steps, on a thread of its own. Batches go through three streams: one
// loads a staging buffer from the host, one swaps it with the pool, and one stores it. So both directions of the link
// work at once. A transfer counts as finished after its swap, since later ones are ordered behind its store here.
class HostTier {
 public:
  // For the current GPU. With `yields_memory` it watches the machine's memory as it grows.
  HostTier(const KvPool& pool, TransferStaging staging, int32_t num_pages, bool yields_memory);
  ~HostTier();
  HostTier(const HostTier&) = delete;
  HostTier& operator=(const HostTier&) = delete;

  void Start(std::span<const BlockCopy> transfers);
  void Await(int64_t count) const;
  int64_t finished() const { return finished_; }
  bool memory_is_short() const { return memory_is_short_; }
  // Pinning can wait for the GPU with a lock that every rank's launches need. So a rank holds this from before the
  // first exchange of a step until all ranks have launched the last.
  std::mutex& pinning() { return pinning_; }

 private:
  struct Buffer {
    Event loaded = CreateEvent();
    Event swapped = CreateEvent(cudaEventDisableTiming | cudaEventBlockingSync);
    Event stored = CreateEvent();
    int64_t num_transfers = 0;
  };

  void Run(int device);
  void Issue(const TransferBatch& batch);
  void Copy(std::span<const TransferBatch::HostCopy> copies, std::byte* staged, bool to_host, cudaStream_t stream);
  void FinishOldestBatch();

  const KvPool pool_;
  const TransferStaging staging_;
  const bool yields_memory_;
  std::mutex pinning_;
  std::atomic<int64_t> finished_ = 0;
  std::atomic<bool> memory_is_short_ = false;

  // Only the thread uses these.
  PinnedPages pages_;
  std::vector<int64_t> last_stores_;  // by host page: the batch that wrote it last
  Stream load_stream_ = CreateStream();
  Stream swap_stream_ = CreateStream(/*priority=*/-1);  // or its blocks would wait behind a whole step's
  Stream store_stream_ = CreateStream();
  std::array<Buffer, TransferStaging::kBuffers> buffers_;
  int64_t issued_batches_ = 0;
  int64_t finished_batches_ = 0;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<BlockCopy> queue_;  // under mutex_, as is stopping_
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace sfi::cuda
