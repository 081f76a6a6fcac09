#include "worker/cuda/pinned_pages.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

namespace sfi::cuda {

PinnedPages::PinnedPages(int32_t num_pages, int64_t page_bytes, std::mutex& pinning)
    : num_pages_(num_pages),
      page_bytes_(page_bytes),
      // Small enough that the driver's lock, which launches also take, is not held for long.
      segment_pages_(static_cast<int32_t>(CeilDiv(int64_t{128} << 20U, page_bytes))),
      pinning_(pinning) {}

std::byte* PinnedPages::Page(int32_t index) {
  SFI_CHECK(index >= 0 && index < num_pages_);
  const int32_t segment = index / segment_pages_;
  while (std::ssize(segments_) <= segment) AddSegment();
  return static_cast<std::byte*>(segments_[segment].memory.get()) + index % segment_pages_ * page_bytes_;
}

void PinnedPages::AddSegment() {
  const int64_t bytes =
      std::min<int64_t>(segment_pages_, num_pages_ - std::ssize(segments_) * segment_pages_) * page_bytes_;
  absl::StatusOr<LazyMemory> memory = ReserveMemory(bytes);
  SFI_CHECK(memory.ok());
  Segment& segment = segments_.emplace_back(Segment{*std::move(memory)});
  // Page faults take most of the time, and here they hold no lock of the driver's.
  auto* data = static_cast<volatile char*>(segment.memory.get());
  for (int64_t offset = 0, step = sysconf(_SC_PAGESIZE); offset < bytes; offset += step) data[offset] = 0;

  const std::scoped_lock lock(pinning_);
  if (cudaHostRegister(segment.memory.get(), bytes, cudaHostRegisterDefault) == cudaSuccess) {
    segment.pin.reset(segment.memory.get());
  } else {
    static_cast<void>(cudaGetLastError());  // copies of pageable memory are only slower
  }
}

}  // namespace sfi::cuda
