#include "worker/cuda/host_tier.h"

#include <algorithm>
#include <numeric>

#include "tests/cuda/gpu_test.h"

namespace sfi::cuda {
namespace {

constexpr int32_t kDevicePages = 24;
constexpr int32_t kHostPages = 40;

// Few pages, so that transfers often depend on each other.
std::vector<BlockCopy> RandomTransfers(std::mt19937& random, int32_t count) {
  std::vector<BlockCopy> transfers;
  for (int32_t i = 0; i < count; ++i) {
    const Block device{Store::kDevicePages, static_cast<int32_t>(random() % kDevicePages)};
    const Block host{Store::kHostPages, static_cast<int32_t>(random() % kHostPages)};
    if (random() % 3 != 0) transfers.push_back({device, host});
    if (random() % 3 != 0)
      transfers.push_back({{Store::kHostPages, static_cast<int32_t>(random() % kHostPages)}, device});
  }
  return transfers;
}

// For each page, the number of the page whose content it has. The host's are numbered after the device's.
struct Contents {
  Contents() {
    std::iota(device.begin(), device.end(), 0);
    std::iota(host.begin(), host.end(), kDevicePages);
  }
  int32_t& At(Block block) { return (block.store == Store::kDevicePages ? device : host)[block.index]; }
  void CopyInOrder(std::span<const BlockCopy> transfers) {
    for (const BlockCopy& copy : transfers) At(copy.to) = At(copy.from);
  }
  bool operator==(const Contents&) const = default;

  std::vector<int32_t> device = std::vector<int32_t>(kDevicePages);
  std::vector<int32_t> host = std::vector<int32_t>(kHostPages);
};

// Needs no GPU.
TEST(TransferBatchTest, BatchesGiveWhatSingleTransfersDo) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    const std::vector<BlockCopy> transfers = RandomTransfers(random, 20);
    Contents expected;
    expected.CopyInOrder(transfers);
    Contents actual;
    for (std::deque queue(transfers.begin(), transfers.end()); !queue.empty();) {
      const TransferBatch batch = TakeBatch(queue, 1 + trial % 8);
      ASSERT_LE(batch.swaps.size(), 1 + trial % 8);
      std::vector<int32_t> staged(batch.swaps.size(), -1);
      for (const auto [host_page, place] : batch.loads) staged[place] = actual.host[host_page];
      for (size_t place = 0; place < staged.size(); ++place) {
        const PageSwap swap = batch.swaps[place];
        const int32_t outgoing = actual.device[swap.page];
        if (swap.loads) actual.device[swap.page] = staged[place];
        if (swap.stores) staged[place] = outgoing;
      }
      for (const auto [host_page, place] : batch.stores) actual.host[host_page] = staged[place];
    }
    ASSERT_TRUE(actual == expected) << "trial " << trial;
  }
}

// As when a prefix comes back to a full pool: each host page that is read takes the next page that is evicted.
TEST(TransferBatchTest, ARestoreThatEvictsIsOneBatch) {
  std::deque<BlockCopy> queue;
  for (int32_t i = 0; i < 8; ++i) {
    queue.push_back({{Store::kDevicePages, i}, {Store::kHostPages, i}});
    queue.push_back({{Store::kHostPages, i + 1}, {Store::kDevicePages, i}});
  }
  EXPECT_EQ(TakeBatch(queue, 8).num_transfers(), 16);
}

using HostTierGpuTest = GpuTest;

TEST_F(HostTierGpuTest, PagesComeBackBitForBitWhateverTheOrder) {
  const KvLayout layout{.num_layers = 30, .num_pages = kDevicePages, .num_kv_heads = 3, .head_dim = 128};
  for (const KvType type : {KvType::kBf16, KvType::kFp8}) {
    // One allocation holds the elements, the tags and the scales, each as [layer][page].
    const int64_t tokens = layout.NumCells() * kPageTokens;
    std::vector<uint8_t> before(kDevicePages * layout.PageBytes(type));
    std::ranges::generate(before, [this] { return random_(); });
    DeviceArena memory;
    KvPool pool{layout, type, reinterpret_cast<std::byte*>(memory.Copy<uint8_t>(before))};
    pool.tags = reinterpret_cast<TokenTag*>(pool.data + pool.DataBytes());
    if (type == KvType::kFp8) pool.scales = reinterpret_cast<TokenScales*>(pool.tags + tokens);
    TransferStaging staging = TransferStaging::Allocate(layout.PageBytes(type), memory);
    staging.pages = 3;
    HostTier tier(pool, staging, kHostPages, /*yields_memory=*/false);

    Contents contents;
    int64_t started = 0;
    for (int round = 0; round < 30; ++round) {
      SFI_CUDA_CHECK(cudaDeviceSynchronize());
      Upload(reinterpret_cast<uint8_t*>(pool.data), before);
      SFI_CUDA_CHECK(cudaDeviceSynchronize());
      std::iota(contents.device.begin(), contents.device.end(), 0);
      std::vector<BlockCopy> transfers;
      for (int32_t page = 0; round == 0 && page < kHostPages; ++page) {
        transfers.push_back({{Store::kDevicePages, page % kDevicePages}, {Store::kHostPages, page}});
      }
      std::ranges::copy(RandomTransfers(random_, 60), std::back_inserter(transfers));
      contents.CopyInOrder(transfers);
      tier.Start(transfers);
      tier.Await(started += std::ssize(transfers));

      const std::vector<uint8_t> after = Download(reinterpret_cast<uint8_t*>(pool.data), before.size());
      const int64_t runs = int64_t{layout.num_layers} * kDevicePages;
      int64_t first = 0;
      for (const int64_t bytes : {pool.DataBytes(), tokens * 4, type == KvType::kFp8 ? tokens * 2 : 0}) {
        for (int64_t run = 0; bytes > 0 && run < runs; ++run) {
          const int64_t source = run - run % kDevicePages + contents.device[run % kDevicePages];
          ASSERT_EQ(
              std::memcmp(&after[first + run * bytes / runs], &before[first + source * bytes / runs], bytes / runs), 0)
              << "round " << round << ", page " << run % kDevicePages;
        }
        first += bytes;
      }
    }
  }
}

}  // namespace
}  // namespace sfi::cuda
