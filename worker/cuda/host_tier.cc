#include "worker/cuda/host_tier.h"

#include <pthread.h>

#include <algorithm>

#include "base/host_resources.h"

namespace sfi::cuda {

// A buffer takes about a millisecond on the link, and its swap may wait as long for a step's kernel to end.
TransferStaging TransferStaging::Allocate(int64_t page_bytes, DeviceArena& memory) {
  const int64_t pages = std::clamp<int64_t>((int64_t{64} << 20U) / page_bytes, 1, kMostSwappedPages);
  return {memory.Allocate<std::byte>(kBuffers * pages * page_bytes), static_cast<int32_t>(pages)};
}

HostTier::HostTier(const KvPool& pool, TransferStaging staging, int32_t num_pages, bool yields_memory)
    : pool_(pool),
      staging_(staging),
      yields_memory_(yields_memory),
      pages_(num_pages, pool.layout.PageBytes(pool.type), pinning_),
      last_stores_(num_pages, -TransferStaging::kBuffers) {
  int device = 0;
  SFI_CUDA_CHECK(cudaGetDevice(&device));
  thread_ = std::thread([this, device] { Run(device); });
}

HostTier::~HostTier() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_one();
  thread_.join();
  static_cast<void>(cudaStreamSynchronize(store_stream_.get()));  // which waits for the other two
}

void HostTier::Start(std::span<const BlockCopy> transfers) {
  if (transfers.empty()) return;
  const std::scoped_lock lock(mutex_);
  queue_.insert(queue_.end(), transfers.begin(), transfers.end());
  changed_.notify_one();
}

void HostTier::Await(int64_t count) const {
  for (int64_t seen = finished_; seen < count; seen = finished_) finished_.wait(seen);
}

void HostTier::Run(int device) {
  pthread_setname_np(pthread_self(), "sfi-transfers");
  SFI_CUDA_CHECK(cudaSetDevice(device));
  while (true) {
    const int64_t in_flight = issued_batches_ - finished_batches_;
    TransferBatch batch;
    {
      std::unique_lock lock(mutex_);
      changed_.wait(lock, [&] { return stopping_ || !queue_.empty() || in_flight > 0; });
      if (stopping_) return;
      if (in_flight < TransferStaging::kBuffers) batch = TakeBatch(queue_, staging_.pages);
    }
    batch.swaps.empty() ? FinishOldestBatch() : Issue(batch);
  }
}

void HostTier::Issue(const TransferBatch& batch) {
  const auto buffer_of = [this](int64_t number) -> Buffer& { return buffers_[number % TransferStaging::kBuffers]; };
  const auto follow = [](const Stream& earlier, const Event& event, const Stream& later) {
    SFI_CUDA_CHECK(cudaEventRecord(event.get(), earlier.get()));
    SFI_CUDA_CHECK(cudaStreamWaitEvent(later.get(), event.get()));
  };
  const int64_t number = issued_batches_++;
  Buffer& buffer = buffer_of(number);
  buffer.num_transfers = batch.num_transfers();
  std::byte* staged =
      staging_.data + number % TransferStaging::kBuffers * staging_.pages * pool_.layout.PageBytes(pool_.type);

  // The loads wait for the last store from this buffer, and for any later one to a page that they read.
  int64_t awaited = number - TransferStaging::kBuffers;
  for (const TransferBatch::HostCopy& load : batch.loads) awaited = std::max(awaited, last_stores_[load.host_page]);
  if (awaited >= 0) SFI_CUDA_CHECK(cudaStreamWaitEvent(load_stream_.get(), buffer_of(awaited).stored.get()));
  for (const TransferBatch::HostCopy& store : batch.stores) last_stores_[store.host_page] = number;

  const size_t segments = pages_.num_segments();
  Copy(batch.loads, staged, /*to_host=*/false, load_stream_.get());
  follow(load_stream_, buffer.loaded, swap_stream_);
  SwapPages(pool_, batch.swaps, staged, swap_stream_.get());
  follow(swap_stream_, buffer.swapped, store_stream_);
  Copy(batch.stores, staged, /*to_host=*/true, store_stream_.get());
  SFI_CUDA_CHECK(cudaEventRecord(buffer.stored.get(), store_stream_.get()));

  // Other servers on this machine may count on the same memory, and pinned pages cannot be swapped out.
  if (yields_memory_ && pages_.num_segments() > segments) {
    const HostMemory ram = ReadHostMemory();
    if (ram.available_bytes < ram.total_bytes / 8) memory_is_short_ = true;
  }
}

void HostTier::Copy(std::span<const TransferBatch::HostCopy> copies, std::byte* staged, bool to_host,
                    cudaStream_t stream) {
  if (copies.empty()) return;
  const int64_t page_bytes = pool_.layout.PageBytes(pool_.type);
  std::vector<void*> on_host;
  std::vector<void*> on_device;
  for (const auto [host_page, place] : copies) {
    on_host.push_back(pages_.Page(host_page));
    on_device.push_back(staged + place * page_bytes);
  }
  const std::vector<size_t> sizes(copies.size(), page_bytes);
  cudaMemcpyAttributes attributes{.srcAccessOrder = cudaMemcpySrcAccessOrderStream,
                                  .flags = cudaMemcpyFlagPreferOverlapWithCompute};
  size_t first_copy = 0;
  SFI_CUDA_CHECK(cudaMemcpyBatchAsync((to_host ? on_host : on_device).data(), (to_host ? on_device : on_host).data(),
                                      sizes.data(), sizes.size(), &attributes, &first_copy, 1, stream));
}

void HostTier::FinishOldestBatch() {
  const Buffer& buffer = buffers_[finished_batches_++ % TransferStaging::kBuffers];
  SFI_CUDA_CHECK(cudaEventSynchronize(buffer.swapped.get()));
  finished_ += buffer.num_transfers;
  finished_.notify_all();
}

}  // namespace sfi::cuda
