#pragma once

#include <cuda_bf16.h>

#include <cmath>
#include <flashinfer/attention/default_prefill_params.cuh>
#include <flashinfer/attention/prefill.cuh>
#include <flashinfer/attention/variants.cuh>

#include "kernels/cuda/prefill_kernels.h"

namespace sfi::cuda {

// FlashInfer derives a length from the gap between two page lists, but ours lie in fixed rows of one table.
struct PortableParams : flashinfer::BatchPrefillPagedParams<nv_bfloat16, nv_bfloat16, nv_bfloat16, int32_t> {
  const int32_t* lengths = nullptr;

  __host__ __device__ uint32_t get_kv_len(uint32_t span) const { return lengths[span]; }
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::NUM_THREADS) PortableKernel(PortableParams params, int32_t head_pages) {
  extern __shared__ uint8_t shared[];
  params.paged_kv.indices += blockIdx.z * head_pages;
  flashinfer::BatchPrefillWithPagedKVCacheDevice<Traits, /*SAME_KV_STRIDES=*/true>(
      params, reinterpret_cast<typename Traits::SharedStoragePaged&>(shared));
}

template <int kHeadDim, flashinfer::MaskMode kMask>
void RunPortableKernel(const PrefillLaunch& launch, cudaStream_t stream) {
  const PrefillShape& shape = launch.shape;
  const PrefillPass& pass = launch.pass;
  const PrefillOperands& operands = launch.operands;
  // Four warps, each with 16 rows and 64 KV tokens at a time, or 32 from heads of 256 on. With heads of 512 they work
  // in pairs, which divide the tokens for the logits and the dimensions for the values.
  constexpr int kRows = PortableTileRows(kHeadDim);
  constexpr int kRowWarps = kRows / 16;
  constexpr int kKeyTiles = kHeadDim < 256 ? 4 : 2;
  using Traits =
      flashinfer::KernelTraits<kMask, kRows, /*NUM_MMA_Q=*/1, kKeyTiles, kHeadDim / 16, kHeadDim / 16, kRowWarps,
                               /*NUM_WARPS_KV=*/4 / kRowWarps, flashinfer::PosEncodingMode::kNone, nv_bfloat16,
                               nv_bfloat16, nv_bfloat16, float, int32_t,
                               flashinfer::DefaultAttention<false, false, false, false>>;
  static_assert(!Traits::IsInvalid());
  const auto elements = [](const Bf16* data) { return reinterpret_cast<nv_bfloat16*>(const_cast<Bf16*>(data)); };
  int32_t* span_columns = const_cast<int32_t*>(operands.schedule) + pass.first_word;
  const int32_t span_words = pass.num_spans + 1;
  int32_t* tile_columns = span_columns + 3 * span_words;
  const KvLayout& layout = shape.layout;
  const int64_t strides[] = {layout.CellElements() * layout.num_kv_heads, layout.CellElements(), kHeadDim};

  PortableParams params;
  params.q = elements(operands.queries);
  params.o = elements(operands.output);
  params.lse = launch.lse;
  params.paged_kv = {static_cast<uint32_t>(layout.num_kv_heads),
                     kPageTokens,
                     kHeadDim,
                     static_cast<uint32_t>(pass.num_spans),
                     flashinfer::QKVLayout::kHND,
                     elements(operands.layer_elements),
                     elements(operands.layer_elements + layout.ValueOffset(0, 0)),
                     strides,
                     const_cast<int32_t*>(operands.page_table),
                     span_columns + span_words,
                     /*last_page_len=*/nullptr};
  params.q_indptr = params.o_indptr = span_columns;
  params.lengths = span_columns + 2 * span_words;
  params.request_indices = tile_columns;
  params.qo_tile_indices = tile_columns + pass.num_tiles;
  params.kv_tile_indices = params.kv_chunk_size_ptr = tile_columns + 2 * pass.num_tiles;
  params.group_size = shape.group_size();
  params.num_qo_heads = shape.num_heads;
  params.q_stride_n = operands.query_stride;
  params.q_stride_h = kHeadDim;
  params.window_left = -1;
  params.sm_scale = 1.0F / std::sqrt(float{kHeadDim});
  params.padded_batch_size = pass.num_tiles;

  const auto kernel = PortableKernel<Traits>;
  constexpr int kSharedBytes = sizeof(typename Traits::SharedStoragePaged);
  SFI_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  kernel<<<dim3(pass.num_tiles, 1, layout.num_kv_heads), dim3(32, kRowWarps, 4 / kRowWarps), kSharedBytes, stream>>>(
      params, shape.head_pages);
  SFI_CUDA_CHECK(cudaGetLastError());
}

template <int kHeadDim>
void RunPortablePrefill(const PrefillLaunch& launch, cudaStream_t stream) {
  if (launch.causal) return RunPortableKernel<kHeadDim, flashinfer::MaskMode::kCausal>(launch, stream);
  RunPortableKernel<kHeadDim, flashinfer::MaskMode::kNone>(launch, stream);
}

}  // namespace sfi::cuda
