#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "kernels/cuda/page_swap.h"
#include "worker/step/block_copy.h"

namespace sfi::cuda {

// Transfers that can be made together: first all reads of host pages, then the swaps, then all writes of host pages.
// A device page that is evicted and then filled has one swap for both.
struct TransferBatch {
  struct HostCopy {
    int32_t host_page;
    int32_t place;  // in `swaps`
  };

  std::vector<PageSwap> swaps;
  std::vector<HostCopy> loads;
  std::vector<HostCopy> stores;

  int64_t num_transfers() const { return std::ssize(loads) + std::ssize(stores); }
};

// Takes transfers from the front for as long as the batch gives what making them one by one would.
TransferBatch TakeBatch(std::deque<BlockCopy>& transfers, int32_t most_pages);

}  // namespace sfi::cuda
