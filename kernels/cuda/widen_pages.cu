#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/widen_pages.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;

// A block for each page of each context. The cells of a page's heads are adjacent in both pools.
__global__ void __launch_bounds__(kThreads)
    WidenKernel(KvPool pool, int32_t layer, Slots slots, const ContextToWiden* contexts, Bf16* target) {
  const ContextToWiden context = contexts[blockIdx.y];
  if (blockIdx.x >= context.num_pages) return;
  const KvLayout& layout = pool.layout;
  const int64_t first_cell = layout.Cell(layer, slots.ContextPages(context.slot)[blockIdx.x], 0);
  const auto* from = reinterpret_cast<const uint2*>(pool.Key<Fp8>(first_cell, 0));
  auto* to = reinterpret_cast<uint4*>(target + layout.KeyOffset(layout.Cell(0, context.first_page + blockIdx.x, 0), 0));
  const int32_t row_vectors = layout.head_dim / 8;
#pragma unroll 4
  for (int32_t i = threadIdx.x; i < layout.num_kv_heads * 2 * kPageTokens * row_vectors; i += kThreads) {
    const int32_t row = i / row_vectors;
    const TokenScales scales =
        pool.scales[KvLayout::TagOffset(first_cell + row / (2 * kPageTokens), row % kPageTokens)];
    to[i] = Fp8ToBf16(from[i], PowerOfTwo(row / kPageTokens % 2 == 0 ? scales.key_exponent : scales.value_exponent));
  }
}

}  // namespace

void WidenPages(const KvPool& pool, int32_t layer, const Slots& slots, const ContextToWiden* contexts,
                int32_t num_contexts, int32_t most_pages, const WidenedPages& target, cudaStream_t stream) {
  Launch(WidenKernel, {dim3(most_pages, num_contexts), kThreads}, stream, pool, layer, slots, contexts,
         target.elements);
}

}  // namespace sfi::cuda
