#pragma once

#include <cstdint>
#include <flashinfer/attention/hopper/kernel_traits.cuh>
#include <flashinfer/attention/hopper/named_barrier.cuh>

#include "kernels/common/kv_layout.h"
#include "kernels/cuda/runtime.h"

// The producer of FlashInfer's Hopper kernel. Its own producer for pages copies with a whole warpgroup, whose registers
// the products then lack. This one is a single warp that has TMA copy each page.
namespace sfi::cuda {

// A panel is the run of a row's elements that TMA swizzles. A tile in shared memory is [panel][row].
inline constexpr int32_t kPanelElements = 64;

// Coordinates are (0, row, start, panel), and name the matrix's row `start + row`. A row from `rows` on reads as zeros.
inline CUtensorMap MapPanels(const Bf16* data, int32_t width, int64_t rows, int64_t starts, uint32_t box_rows,
                             uint32_t box_panels) {
  const cuuint64_t sizes[] = {kPanelElements, cuuint64_t(rows), cuuint64_t(starts), cuuint64_t(width / kPanelElements)};
  const cuuint64_t strides[] = {width * sizeof(Bf16), width * sizeof(Bf16), kPanelElements * sizeof(Bf16)};
  const cuuint32_t box[] = {kPanelElements, box_rows, 1, box_panels};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  CUtensorMap map;
  SFI_CHECK(CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
                &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, const_cast<Bf16*>(data), sizes, strides, box, steps,
                CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) == CUDA_SUCCESS);
  return map;
}

// The public names are those that the kernel expects of a mainloop.
template <typename Traits, bool kCausal>
class PageLoader {
  static constexpr int32_t kQueries = Traits::CTA_Q;
  static constexpr int32_t kKeys = Traits::CTA_KV;
  static constexpr int32_t kHeadDim = Traits::HEAD_DIM_QK;
  static constexpr int32_t kPanels = kHeadDim / kPanelElements;
  static constexpr int32_t kTilePages = kKeys / kPageTokens;
  static constexpr int32_t kCellRows = 2 * kPageTokens;
  static_assert(kKeys % kPageTokens == 0 && kTilePages <= cutlass::NumThreadsPerWarp);

 public:
  using MainloopPipeline = typename Traits::MainloopPipeline;
  using WarpScheduler = flashinfer::WarpScheduler<Traits, /*UseSchedulerBarrier=*/kHeadDim <= 128>;
  using State = typename MainloopPipeline::PipelineState;
  static constexpr bool USE_TMA_LOAD_KV = true;
  static constexpr uint32_t TmaTransactionBytesK = kKeys * kHeadDim * sizeof(Bf16);
  static constexpr uint32_t TmaTransactionBytesV = TmaTransactionBytesK;

  struct Params {
    CUtensorMap queries;
    CUtensorMap cells;
    const int32_t* page_table;
    int32_t num_kv_heads;
    struct {
      float sm_scale;
    } additional_params;
    int32_t window_left = -1;
  };

  static CUtensorMap MapQueries(const Bf16* queries, int32_t stride, int32_t tokens) {
    return MapPanels(queries, stride, tokens, 1, kQueries, kPanels);
  }
  static CUtensorMap MapCells(const Bf16* layer_elements, const KvLayout& layout) {
    return MapPanels(layer_elements, kHeadDim, kPageTokens, layout.Cell(1, 0, 0) * kCellRows - kPageTokens + 1,
                     kPageTokens, 1);
  }

  __device__ static void prefetch_tma_descriptors(const Params& params) {
    cute::prefetch_tma_descriptor(&params.queries);
    cute::prefetch_tma_descriptor(&params.cells);
  }

  __device__ int get_num_kv_tiles(const Params&, int query_tile, int num_tokens, int length) const {
    return CeilDiv(kCausal ? Min(length, length - num_tokens + (query_tile + 1) * kQueries) : length, kKeys);
  }

  // The consumers take a tile's keys one step before its values, and go from the last tile to the first.
  template <bool kSlides, typename Work, typename Shared, typename Scheduler, typename SchedulerParams, typename Info>
  __device__ void load(const Params& params, MainloopPipeline keys, MainloopPipeline values, State& key_state,
                       State& value_state, Shared& shared, Scheduler&, const SchedulerParams&, Info&, const Work& work,
                       int work_index) const {
    const auto [query_tile, head, kv_head, first_token, first_page, num_tokens, length, span] = work;
    const int32_t lane = threadIdx.x;
    const int32_t* pages = params.page_table + first_page;
    // A lambda cannot capture the bindings.
    const int32_t context = length;
    const int32_t own_kv_head = kv_head;
    const auto key_row = [&](int32_t position) {
      const bool exists = position >= 0 && position < context;
      return exists ? (__ldg(pages + position / kPageTokens) * params.num_kv_heads + own_kv_head) * kCellRows : 0;
    };
    int32_t tile = get_num_kv_tiles(params, query_tile, num_tokens, length) - 1;
    int32_t position = tile * kKeys + lane % kTilePages * kPageTokens;  // of the page that this lane looks up
    int32_t row = key_row(position);
    int32_t next_row = key_row(position - kKeys);
    CopyTile(params, keys, key_state, shared.smem_k.data(), row);

    cutlass::arch::NamedBarrier::sync(Traits::NUM_MMA_THREADS + Traits::NUM_PRODUCER_THREADS,
                                      static_cast<int>(flashinfer::NamedBarriers::kQueryEmpty));
    if (lane == 0) {
      shared.barrier_Q.arrive_and_expect_tx(kQueries * kHeadDim * sizeof(Bf16));
      cute::SM90_TMA_LOAD_4D::copy(&params.queries, reinterpret_cast<uint64_t*>(&shared.barrier_Q), kCachePolicy,
                                   shared.smem_q.data(), 0, first_token + query_tile * kQueries, 0, head * kPanels);
    }
    // The last outputs leave through the values' memory.
    shared.barrier_O.wait((work_index + 1) % 2);

    if (tile > 0) CopyTile(params, keys, key_state, shared.smem_k.data(), next_row);
    int32_t later_row = key_row(position - 2 * kKeys);
    // Past the context a page may hold NaN. The mask hides such keys, but a value would spoil the sum at any weight.
    CopyTile(params, values, value_state, shared.smem_v.data(), row + kPageTokens, context - tile * kKeys);
#pragma unroll 1
    while (--tile >= 0) {
      position -= kKeys;
      row = next_row;
      next_row = later_row;
      later_row = key_row(position - 2 * kKeys);
      if (tile > 0) CopyTile(params, keys, key_state, shared.smem_k.data(), next_row);
      CopyTile(params, values, value_state, shared.smem_v.data(), row + kPageTokens);
    }
  }

  __device__ void load_tail(MainloopPipeline keys, MainloopPipeline values, State& key_state,
                            State& value_state) const {
    if (threadIdx.x != 0) return;
    keys.producer_tail(key_state);
    values.producer_tail(value_state);
  }

 private:
  static constexpr auto kCachePolicy = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);

  // Lane i gives the `row` at which page i of the tile begins. All but the first `tokens` rows arrive as zeros. The
  // loop is the same in every lane, since TMA takes uniform operands: a copy by each lane of its own page is far
  // slower.
  __device__ static void CopyTile(const Params& params, MainloopPipeline& pipeline, State& state,
                                  typename Traits::DTypeKV* stages, int32_t row, int32_t tokens = kKeys) {
    pipeline.producer_acquire(state);
    uint64_t* barrier = pipeline.producer_get_barrier(state);
    auto* tile = stages + state.index() * kKeys * kHeadDim;
#pragma unroll
    for (int32_t page = 0; page < kTilePages; ++page) {
      const int32_t missing = Min(Max((page + 1) * kPageTokens - tokens, 0), kPageTokens);
      const int32_t start = __shfl_sync(0xFFFFFFFFU, row, page) - missing;
      if (!cute::elect_one_sync()) continue;
#pragma unroll
      for (int32_t panel = 0; panel < kPanels; ++panel) {
        cute::SM90_TMA_LOAD_4D::copy(&params.cells, barrier, kCachePolicy,
                                     tile + (panel * kKeys + page * kPageTokens) * kPanelElements, 0, missing, start,
                                     panel);
      }
    }
    ++state;
  }
};

}  // namespace sfi::cuda
