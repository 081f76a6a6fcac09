#pragma once

// First: see cmake/Cuda.cmake.
#include <amended_epilogue.cuh>
// The rest.
#include <cmath>
#include <flashinfer/attention/hopper/default_params.cuh>
#include <flashinfer/attention/hopper/prefill_sm90.cuh>
#include <flashinfer/attention/hopper/variants.cuh>

#include "kernels/cuda/prefill_kernels.h"

namespace sfi::cuda {

template <int kHeadDim>
void RunHopperPrefill(const PrefillLaunch& launch, cudaStream_t stream) {
  const PrefillShape& shape = launch.shape;
  const PrefillPass& pass = launch.pass;
  const PrefillOperands& operands = launch.operands;
  using Element = cutlass::bfloat16_t;
  using Params = flashinfer::BatchPrefillPagedParams<Element, Element, Element, int32_t>;
  using Traits = flashinfer::AttentionKernelTraits < /*USE_TMA_LOAD_KV=*/false, kHeadDim, kHeadDim,
        HopperTileTokens(kHeadDim), /*CTA_KV=*/
      kHeadDim<256 ? 96 : 64, /*NUM_STAGES=*/2, Element, Element, Element, int32_t, flashinfer::StandardAttention>;
  const auto elements = [](const Bf16* data) { return reinterpret_cast<Element*>(const_cast<Bf16*>(data)); };
  const auto column = [&](int index) {
    return const_cast<int32_t*>(operands.schedule) + pass.first_word + index * pass.num_tiles;
  };
  const KvLayout& layout = shape.layout;

  Params params{};
  params.q_ptr = elements(operands.queries);
  params.k_ptr = elements(operands.layer_elements);
  params.v_ptr = elements(operands.layer_elements + layout.ValueOffset(0, 0));
  params.o_ptr = elements(operands.output);
  params.lse_ptr = launch.lse;
  params.kv_indices = const_cast<int32_t*>(operands.page_table);
  params.qo_tile_indices = column(kTileIndex);
  params.head_indices = column(kHead);
  params.qo_indptr = column(kFirstToken);
  params.kv_indptr = column(kFirstPage);
  params.qo_lens = column(kNumTokens);
  params.kv_lens = column(kLength);
  params.batch_indices = column(kSpan);
  params.work_indptr = column(kHopperColumns);
  params.additional_params.sm_scale = 1.0F / std::sqrt(float{kHeadDim});
  params.q_stride_n = operands.query_stride;
  params.o_stride_n = shape.num_heads * kHeadDim;
  params.q_stride_h = params.o_stride_h = params.k_stride_n = params.v_stride_n = kHeadDim;
  params.k_stride_h = params.v_stride_h = layout.CellElements();
  params.k_page_stride = params.v_page_stride = layout.CellElements() * layout.num_kv_heads;
  params.nnz_qo = pass.end_token;
  params.num_qo_heads = shape.num_heads;
  params.num_kv_heads = layout.num_kv_heads;
  params.group_size = shape.group_size();
  params.page_size = kPageTokens;
  params.window_left = -1;
  params.causal = launch.causal;
  const auto run = [&]<bool kCausal>() {
    return flashinfer::BatchPrefillWithPagedKVCacheKernelTraitsDispatched<Traits, /*LEFT_SLIDING_WINDOW=*/false,
                                                                          kCausal,
                                                                          /*SAME_SCHEDULE_FOR_ALL_HEADS=*/false>(
        params, stream);
  };
  SFI_CUDA_CHECK(launch.causal ? run.template operator()<true>() : run.template operator()<false>());
}

}  // namespace sfi::cuda
