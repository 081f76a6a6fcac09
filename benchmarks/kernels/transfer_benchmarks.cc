// The host tier's transfers of 128K tokens at Qwen3-4B's shape, beside plain copies over the same link.
#include <benchmark/benchmark.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "worker/cuda/host_tier.h"

namespace sfi::cuda {
namespace {

constexpr KvLayout kLayout{.num_layers = 36, .num_pages = 8192, .num_kv_heads = 8, .head_dim = 128};
constexpr int64_t kPageBytes = kLayout.PageBytes(KvType::kBf16);

// The arguments say whether bytes go out to the host, and whether they come in. A rate is that of one direction.
void Link(benchmark::State& state) {
  constexpr int64_t kBytes = int64_t{1} << 30U;
  DeviceArena memory;
  auto* device = memory.Allocate<std::byte>(2 * kBytes);
  PinnedArena pinned;
  std::byte* host = pinned.Allocate<std::byte>(2 * kBytes).data();
  const Stream out = CreateStream();
  const Stream in = CreateStream();
  while (state.KeepRunning()) {
    if (state.range(0) != 0) SFI_CUDA_CHECK(cudaMemcpyAsync(host, device, kBytes, cudaMemcpyDefault, out.get()));
    if (state.range(1) != 0) {
      SFI_CUDA_CHECK(cudaMemcpyAsync(device + kBytes, host + kBytes, kBytes, cudaMemcpyDefault, in.get()));
    }
    SFI_CUDA_CHECK(cudaDeviceSynchronize());
  }
  state.SetBytesProcessed(state.iterations() * kBytes);
}

// With neither direction, it times the first eviction, which takes and pins the memory.
void Transfers(benchmark::State& state) {
  DeviceArena memory;
  KvPool pool{kLayout, KvType::kBf16};
  pool.data = memory.Allocate<std::byte>(pool.DataBytes());
  pool.tags = memory.Allocate<TokenTag>(kLayout.NumCells() * kPageTokens);
  HostTier tier(pool, TransferStaging::Allocate(kPageBytes, memory), kLayout.num_pages + 1, /*yields_memory=*/false);
  std::vector<int32_t> host_pages(kLayout.num_pages + 1);
  std::iota(host_pages.begin(), host_pages.end(), 0);
  int64_t started = 0;
  const auto transfer = [&](bool out, bool in) {
    std::vector<BlockCopy> copies;
    for (int32_t page = 0; page < kLayout.num_pages; ++page) {
      if (out) copies.push_back({{Store::kDevicePages, page}, {Store::kHostPages, host_pages[page]}});
      if (in) copies.push_back({{Store::kHostPages, host_pages[page + 1]}, {Store::kDevicePages, page}});
    }
    tier.Start(copies);
    tier.Await(started += std::ssize(copies));
    SFI_CUDA_CHECK(cudaDeviceSynchronize());
  };
  const bool grows = state.range(0) == 0 && state.range(1) == 0;
  if (!grows) {
    std::shuffle(host_pages.begin(), host_pages.end(), std::mt19937(1));
    transfer(true, true);
  }
  while (state.KeepRunning()) transfer(grows || state.range(0) != 0, state.range(1) != 0);
  state.SetBytesProcessed(state.iterations() * kLayout.num_pages * kPageBytes);
}

void InEachDirection(benchmark::internal::Benchmark* cases) {
  cases->ArgNames({"out", "in"})
      ->Args({1, 0})
      ->Args({0, 1})
      ->Args({1, 1})
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

BENCHMARK(Link)->Apply(InEachDirection)->Iterations(4);
BENCHMARK(Transfers)->Apply(InEachDirection)->Args({0, 0})->Iterations(1);

}  // namespace
}  // namespace sfi::cuda
