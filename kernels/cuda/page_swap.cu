#include <algorithm>

#include "kernels/cuda/page_swap.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kUnroll = 4;

// Passed by value, so that no upload queues behind the pages on the link.
struct SwapList {
  PageSwap swaps[kMostSwappedPages];
};

// `bytes` is a multiple of 16. Returns the end of the staged bytes.
__device__ uint4* SwapRun(PageSwap swap, void* in_pool, int64_t bytes, uint4* staged) {
  auto* own = static_cast<uint4*>(in_pool);
  const auto count = static_cast<int32_t>(bytes / sizeof(uint4));
  for (int32_t first = threadIdx.x; first < count; first += kUnroll * kThreads) {
    uint4 outgoing[kUnroll];
    uint4 incoming[kUnroll];
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int32_t at = first + i * kThreads;
      outgoing[i] = at < count && swap.stores ? __ldcs(own + at) : uint4{};
      incoming[i] = at < count && swap.loads ? __ldcs(staged + at) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kUnroll; ++i) {
      const int32_t at = first + i * kThreads;
      if (at < count && swap.stores) __stcs(staged + at, outgoing[i]);
      if (at < count && swap.loads) __stcs(own + at, incoming[i]);
    }
  }
  return staged + count;
}

// A block takes one layer of one page. Staged, that is its elements, then its tags, then any scales.
__global__ void SwapPagesKernel(KvPool pool, const __grid_constant__ SwapList list, int64_t layer_bytes,
                                std::byte* staging) {
  const KvLayout& layout = pool.layout;
  const PageSwap swap = list.swaps[blockIdx.y];
  const int64_t cell = layout.Cell(static_cast<int32_t>(blockIdx.x), swap.page, 0);
  const int64_t cell_bytes = layout.CellElements() * ElementBytes(pool.type);
  const int64_t tokens = int64_t{layout.num_kv_heads} * kPageTokens;
  auto* staged = reinterpret_cast<uint4*>(staging + (int64_t{blockIdx.y} * gridDim.x + blockIdx.x) * layer_bytes);
  staged = SwapRun(swap, pool.data + cell * cell_bytes, layout.num_kv_heads * cell_bytes, staged);
  staged = SwapRun(swap, pool.tags + KvLayout::TagOffset(cell, 0), tokens * sizeof(TokenTag), staged);
  if (pool.scales != nullptr) {
    SwapRun(swap, pool.scales + KvLayout::TagOffset(cell, 0), tokens * sizeof(TokenScales), staged);
  }
}

}  // namespace

void SwapPages(const KvPool& pool, std::span<const PageSwap> swaps, std::byte* staging, cudaStream_t stream) {
  SFI_CHECK(std::ssize(swaps) <= kMostSwappedPages);
  SwapList list{};
  std::ranges::copy(swaps, list.swaps);
  const int32_t layers = pool.layout.num_layers;
  Launch(SwapPagesKernel, {dim3(layers, swaps.size()), kThreads}, stream, pool, list,
         pool.layout.PageBytes(pool.type) / layers, staging);
}

}  // namespace sfi::cuda
