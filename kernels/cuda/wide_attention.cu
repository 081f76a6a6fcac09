#include "kernels/cuda/wide_attention.h"
#include "kernels/cuda/wide_by_warpgroup.cuh"
#include "kernels/cuda/wide_by_warps.cuh"

// Split-KV over all rows' pages, balanced by the cost units of decode_work.h. Block (x, y) takes range y of the pages
// for segment x, and writes a partial result for each row that it touches. A second kernel merges those.
namespace sfi::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;

// Whether the warpgroup kernel can take such a cache, on a GPU that has warpgroups.
template <int kHeadDim, typename Element>
constexpr bool kSuitsWarpgroups = !kIsFp8<Element> && kHeadDim <= 256;

template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kThreads, kLongStepBlocks) WideKernel(const __grid_constant__ Wide wide) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  const DecodeLayer& layer = wide.layer;
  const RowSpan* spans = layer.step.spans;
  LetNextStart();
  const int32_t num_rows = layer.step.header->num_decode_rows;
  const int32_t first_unit = blockIdx.y * layer.step.header->units_per_block;
  const int32_t end_unit = first_unit + layer.step.header->units_per_block;
  int32_t index = 0;
  for (int32_t first = 0; first < num_rows; first += kThreads) {
    index += __syncthreads_count(first + threadIdx.x < num_rows && spans[first + threadIdx.x].end_unit <= first_unit);
  }

  for (; index < num_rows && spans[index].first_unit < end_unit; ++index) {
    const Piece piece(layer, index, first_unit, end_unit);
    if constexpr (kHasWarpgroups && kSuitsWarpgroups<kHeadDim, Element>) {
      by_warpgroup::Attend<kHeadDim>(wide, piece, shared);
    } else {
      by_warps::Attend<kHeadDim, Element>(wide, piece, shared);
    }
  }
  WaitForPrevious();
}

// Block (token, head). Each thread merges four dimensions of some of the partial results.
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads) MergeKernel(const __grid_constant__ Wide wide) {
  constexpr int kSlices = kHeadDim / 4;
  __shared__ float4 of_thread[2][kThreads];
  const DecodeLayer& layer = wide.layer;
  LetNextStart();
  const StepHeader header = *layer.step.header;
  if (blockIdx.x >= header.num_decode_tokens) return WaitForPrevious();
  const RowSpan span = layer.step.spans[layer.step.rows[blockIdx.x].place.decode_row];
  const int32_t last_block = (span.end_unit - 1) / header.units_per_block;
  LogNormalisers* normalisers = layer.OwnRecord().normalisers;
  WaitForPrevious();

  MergedSlice merged;
#pragma unroll 4
  for (int32_t block = span.first_unit / header.units_per_block + threadIdx.x / kSlices; block <= last_block;
       block += kThreads / kSlices) {
    const float4* part = wide.Partial<kHeadDim>(block, blockIdx.x, blockIdx.y);
    merged.Add(part[threadIdx.x % kSlices], part[kSlices]);
  }
  of_thread[0][threadIdx.x] = merged.values;
  of_thread[1][threadIdx.x] = merged.PackedSums();
  __syncthreads();
  if (threadIdx.x >= kSlices) return;
  for (int other = threadIdx.x + kSlices; other < kThreads; other += kSlices) {
    merged.Add(of_thread[0][other], of_thread[1][other]);
  }
  const int64_t head = int64_t{blockIdx.x} * layer.num_heads + blockIdx.y;
  merged.StoreNormalised(layer.output + head * kHeadDim + 4 * threadIdx.x, layer.transform.sinks, blockIdx.y);
  if (threadIdx.x == 0) normalisers[head] = merged.Normalisers();
}

dim3 Grid(int32_t num_heads, const KvLayout& layout) {
  const int32_t segments = layout.num_kv_heads * TilesPerGroup(num_heads / layout.num_kv_heads);
  return dim3(segments, WideBlocks(Gpu().multiprocessors, segments));
}

}  // namespace

int64_t WidePartialFloats(int64_t max_tokens, int32_t num_heads, const KvLayout& layout) {
  return (int64_t{Grid(num_heads, layout).y} * kMaxRowTokens + max_tokens) * num_heads *
         (layout.head_dim + kSoftmaxSumFloats);
}

void WideAttention(const DecodeLayer& layer, int32_t tokens, float* partials, cudaStream_t stream) {
  const Wide wide{layer, partials};
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    const bool may_use_warpgroups = Gpu().code_architecture == 90 && kSuitsWarpgroups<kHeadDim, Element>;
    const size_t shared_bytes =
        may_use_warpgroups ? by_warpgroup::kSharedBytes : by_warps::SharedBytes<kHeadDim, Element>();
    Launch(WideKernel<kHeadDim, Element>,
           {Grid(layer.num_heads, layer.pool.layout), kThreads, shared_bytes, Start::kEarly}, stream, wide);
    Launch(MergeKernel<kHeadDim>, {dim3(tokens, layer.num_heads), kThreads, 0, Start::kEarly}, stream, wide);
  });
}

}  // namespace sfi::cuda
