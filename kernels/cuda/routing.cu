#include "kernels/cuda/expert_choice.cuh"
#include "kernels/cuda/four_floats.cuh"
#include "kernels/cuda/routing.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kAddThreads = 128;

__device__ void FinishNorm(const Routing& routing, const DeferredNorm& norm, int32_t token) {
  float squares = 0;
#pragma unroll
  for (int part = Lane(); part < kSquareSumParts; part += kWarpSize) {
    squares += norm.square_sums[token * kSquareSumParts + part];
  }
  const float scale = rsqrtf(WarpReduce(squares, Add{}) / routing.hidden + norm.epsilon);
  if (Lane() == 0) routing.scratch.norm_scales[token] = scale;
}

// By one block. The order of an expert's rows is left to chance, since no row's result depends on its neighbours.
__device__ void GroupRows(const Routing& routing, int32_t tile_tokens) {
  extern __shared__ int32_t next_row[];  // by expert; first their counts
  const RoutingScratch& scratch = routing.scratch;
  const int32_t num_rows = routing.LiveTokens() * routing.per_token;
  const auto take_row = [&](int32_t choice) {
    return atomicAdd(&next_row[__ldcg(&scratch.choices[choice].expert)], 1);
  };
  for (int32_t expert = threadIdx.x; expert < routing.experts; expert += kThreads) next_row[expert] = 0;
  __syncthreads();
#pragma unroll 4
  for (int32_t choice = threadIdx.x; choice < num_rows; choice += kThreads) take_row(choice);
  __syncthreads();

  int32_t rows = 0;
  int32_t tiles = 0;
  for (int32_t first = 0; first < routing.experts; first += kThreads) {
    const int32_t expert = first + threadIdx.x;
    const int32_t count = expert < routing.experts ? next_row[expert] : 0;
    const PrefixSum row = BlockPrefixSum<kThreads>(count);
    const PrefixSum tile = BlockPrefixSum<kThreads>(CeilDiv(count, tile_tokens));
    if (count > 0) next_row[expert] = rows + row.before;
    for (int32_t done = 0; done < count; done += tile_tokens) {
      scratch.tiles[tiles + tile.before + done / tile_tokens] = {expert, rows + row.before + done,
                                                                 Min(count - done, tile_tokens)};
    }
    rows += row.total;
    tiles += tile.total;
  }
  if (threadIdx.x == 0) *scratch.num_tiles = tiles;
  __syncthreads();
#pragma unroll 4
  for (int32_t choice = threadIdx.x; choice < num_rows; choice += kThreads) {
    const int32_t row = take_row(choice);
    scratch.choices[choice].row = row;
    scratch.row_tokens[row] = choice / routing.per_token;
  }
}

__global__ void __launch_bounds__(kThreads) RouteKernel(Routing routing, DeferredNorm norm, int32_t tile_tokens) {
  LetNextStart();
  const int32_t token = blockIdx.x * kWarps + Warp();
  const bool live = token < routing.LiveTokens();
  WaitForPrevious();
  if (live && norm.square_sums != nullptr) FinishNorm(routing, norm, token);
  const RoutingScratch& scratch = routing.scratch;
  const int64_t first = int64_t{token} * routing.experts;
  if (live)
    ChooseExperts(routing, scratch.logits + first, scratch.scores + first,
                  scratch.choices + int64_t{token} * routing.per_token);
  if (gridDim.x == 1 || IsLastBlockToArrive(routing.scratch.arrivals, gridDim.x)) GroupRows(routing, tile_tokens);
}

__device__ float4 AddChoices(const Routing& routing, const Bf16* outputs, int64_t token, int32_t column, float4 sum) {
#pragma unroll 8
  for (int32_t place = 0; place < routing.per_token; ++place) {
    const ExpertChoice choice = routing.scratch.choices[token * routing.per_token + place];
    const float4 output = LoadFour(outputs + int64_t{choice.row} * routing.hidden + column);
    sum = {sum.x + choice.weight * output.x, sum.y + choice.weight * output.y, sum.z + choice.weight * output.z,
           sum.w + choice.weight * output.w};
  }
  return sum;
}

// Thread (x, token) has four elements.
__global__ void __launch_bounds__(kAddThreads)
    AddOutputsKernel(Routing routing, const Bf16* outputs, float* residual, const Bf16* next_gain, DeferredNorm next) {
  const int64_t token = blockIdx.x;
  const int32_t column = (blockIdx.y * kAddThreads + threadIdx.x) * 4;
  const bool live = token < routing.LiveTokens();
  const float4 gain = next_gain != nullptr && column < routing.hidden ? LoadFour(next_gain + column) : float4{};
  WaitForPrevious();
  LetNextStart();  // only now, so that the next product's blocks spread evenly: see between_products.cuh
  if (!live) return;
  float4 sum{};
  if (column < routing.hidden) {
    auto* target = reinterpret_cast<float4*>(residual + token * routing.hidden + column);
    *target = sum = AddChoices(routing, outputs, token, column, *target);
    if (next_gain != nullptr) StoreProducts(sum, gain, 1.0F, next.scaled + token * routing.hidden + column);
  }
  if (next_gain == nullptr) return;
  const float squares = BlockReduce<kAddThreads>(SquareSum(sum), Add{});
  for (uint32_t part = threadIdx.x * gridDim.y + blockIdx.y; part < kSquareSumParts; part += kAddThreads * gridDim.y) {
    next.square_sums[token * kSquareSumParts + part] = part == blockIdx.y ? squares : 0.0F;
  }
}

// The smallest that holds the tokens of an average expert, with room for a popular one.
TileSize TileSizeFor(int32_t rows, int32_t experts) {
  for (const TileSize size : {TileSize::kSmall, TileSize::kMedium}) {
    if (rows <= experts * static_cast<int32_t>(size) * 3 / 4) return size;
  }
  return TileSize::kLarge;
}

}  // namespace

TileList RouteTokens(const Routing& routing, const DeferredNorm* norm, cudaStream_t stream) {
  const int32_t rows = routing.tokens * routing.per_token;
  const TileSize size = TileSizeFor(rows, routing.experts);
  const auto tile_tokens = static_cast<int32_t>(size);
  Launch(RouteKernel,
         {dim3(CeilDiv(routing.tokens, kWarps)), kThreads, routing.experts * sizeof(int32_t), Start::kEarly}, stream,
         routing, norm != nullptr ? *norm : DeferredNorm{}, tile_tokens);
  return {routing.scratch.tiles, routing.scratch.num_tiles, Min(rows, rows / tile_tokens + routing.experts), size};
}

void AddExpertOutputs(const Routing& routing, const Bf16* outputs, float* residual, const Bf16* next_gain,
                      const DeferredNorm& next, cudaStream_t stream) {
  const int32_t parts = CeilDiv(routing.hidden, 4 * kAddThreads);
  // The next product must overwrite every part of the norm that this fills.
  SFI_CHECK(next_gain == nullptr || parts <= Min(Gpu().multiprocessors, kSquareSumParts));
  Launch(AddOutputsKernel, {dim3(routing.tokens, parts), kAddThreads, 0, Start::kEarly}, stream, routing, outputs,
         residual, next_gain, next);
}

}  // namespace sfi::cuda
