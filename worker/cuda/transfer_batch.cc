#include "worker/cuda/transfer_batch.h"

#include <algorithm>

namespace sfi::cuda {

TransferBatch TakeBatch(std::deque<BlockCopy>& transfers, int32_t most_pages) {
  TransferBatch batch;
  for (; !transfers.empty(); transfers.pop_front()) {
    const auto [from, to] = transfers.front();
    const bool loads = to.store == Store::kDevicePages;
    const int32_t page = (loads ? to : from).index;
    const int32_t host_page = (loads ? from : to).index;
    if (std::ranges::count(batch.stores, host_page, &TransferBatch::HostCopy::host_page) > 0) break;
    const auto place =
        static_cast<int32_t>(std::ranges::find(batch.swaps, page, &PageSwap::page) - batch.swaps.begin());
    if (place == std::ssize(batch.swaps)) {
      if (place == most_pages) break;
      batch.swaps.push_back({.page = page});
    } else if (!loads || batch.swaps[place].loads) {
      break;
    }
    (loads ? batch.swaps[place].loads : batch.swaps[place].stores) = true;
    (loads ? batch.loads : batch.stores).push_back({host_page, place});
  }
  return batch;
}

}  // namespace sfi::cuda
