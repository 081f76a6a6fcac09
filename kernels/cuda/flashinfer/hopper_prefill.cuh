#pragma once

// First: see cmake/Cuda.cmake.
#include <amended_epilogue.cuh>
// The rest.
#include <cmath>
#include <flashinfer/attention/hopper/prefill_sm90.cuh>
#include <flashinfer/attention/hopper/variants.cuh>

#include "kernels/cuda/flashinfer/hopper_page_loader.cuh"
#include "kernels/cuda/prefill_kernels.h"

namespace sfi::cuda {

template <int kHeadDim, int kTileKeys, bool kCausal>
void RunHopperKernel(const PrefillLaunch& launch, cudaStream_t stream) {
  const PrefillShape& shape = launch.shape;
  const PrefillPass& pass = launch.pass;
  const PrefillOperands& operands = launch.operands;
  using Element = cutlass::bfloat16_t;
  using Traits = flashinfer::AttentionKernelTraits</*USE_TMA_LOAD_KV=*/true, kHeadDim, kHeadDim,
                                                   HopperTileTokens(kHeadDim), kTileKeys, /*NUM_STAGES=*/2, Element,
                                                   Element, Element, int32_t, flashinfer::StandardAttention>;
  using Loader = PageLoader<Traits, kCausal>;
  using Epilogue = flashinfer::CollectiveEpilogue<Traits>;
  using Scheduler = flashinfer::BatchPrefillPersistentTileScheduler<int32_t>;
  const auto column = [&](int index) {
    return const_cast<int32_t*>(operands.schedule) + pass.first_word + index * pass.num_tiles;
  };

  const typename Loader::Params inputs{
      .queries = Loader::MapQueries(operands.queries, operands.query_stride, pass.end_token),
      .cells = Loader::MapCells(operands.layer_elements, shape.layout),
      .page_table = operands.page_table,
      .num_kv_heads = shape.layout.num_kv_heads,
      .additional_params = {1.0F / std::sqrt(float{kHeadDim})}};
  const typename Epilogue::Params outputs{
      reinterpret_cast<Element*>(operands.output),
      flashinfer::get_gmem_layout(pass.end_token, shape.num_heads, kHeadDim, shape.num_heads * kHeadDim, kHeadDim),
      launch.lse, flashinfer::get_lse_gmem_layout(pass.end_token, shape.num_heads)};
  const Scheduler::Params tiles{.work_indptr = column(kHopperColumns),
                                .head_indices = column(kHead),
                                .qo_tile_indices = column(kTileIndex),
                                .qo_indptr = column(kFirstToken),
                                .kv_indptr = column(kFirstPage),
                                .qo_lens = column(kNumTokens),
                                .kv_lens = column(kLength),
                                .batch_indices = column(kSpan),
                                .group_size_fastdiv = cutlass::FastDivmod(shape.group_size())};
  Launch(
      flashinfer::PrefillWithKVCacheKernel<Loader, Epilogue, Traits, /*LEFT_SLIDING_WINDOW=*/false, kCausal, Scheduler>,
      {dim3(Gpu().multiprocessors), Traits::NUM_THREADS, sizeof(typename Traits::SharedStorage)}, stream, inputs,
      outputs, tiles);
}

template <int kHeadDim>
void RunHopperPrefill(const PrefillLaunch& launch, cudaStream_t stream) {
  constexpr int kTileKeys = kHeadDim == 256 ? 64 : 128;
  // Longer tiles are quicker, but would not divide the pieces of a split prefix.
  if (launch.causal) return RunHopperKernel < kHeadDim, kHeadDim == 128 ? 176 : kTileKeys, true > (launch, stream);
  RunHopperKernel<kHeadDim, kTileKeys, false>(launch, stream);
}

}  // namespace sfi::cuda
