#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <vector>

#include "base/lazy_memory.h"
#include "worker/cuda/resources.h"

namespace sfi::cuda {

// The host tier's pages. Their memory is taken and pinned in segments, from the first page up to the last that has
// been asked for. One thread uses it.
class PinnedPages {
 public:
  // `pinning` is held while the driver pins a segment.
  PinnedPages(int32_t num_pages, int64_t page_bytes, std::mutex& pinning);

  std::byte* Page(int32_t index);
  size_t num_segments() const { return segments_.size(); }

 private:
  struct Segment {
    LazyMemory memory;
    Owned<void*, cudaHostUnregister> pin;  // null if the driver refused
  };

  void AddSegment();

  int32_t num_pages_;
  int64_t page_bytes_;
  int32_t segment_pages_;
  std::mutex& pinning_;
  std::vector<Segment> segments_;
};

}  // namespace sfi::cuda
