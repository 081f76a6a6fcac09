#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/device_views.h"

namespace sfi::cuda {

inline constexpr int32_t kMostSwappedPages = 256;

struct PageSwap {
  int32_t page;
  bool stores;  // the page's content goes to the staging buffer
  bool loads;   // the buffer's goes to the page
};

// A page is scattered over the pool's layers, and a copy engine wants it in one run. This moves swap i's page to, from
// or both to and from the KvLayout::PageBytes at place i of `staging`.
void SwapPages(const KvPool& pool, std::span<const PageSwap> swaps, std::byte* staging, cudaStream_t stream);

}  // namespace sfi::cuda
