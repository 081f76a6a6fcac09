#include "kernels/cuda/expert_choice.cuh"
#include "kernels/cuda/four_floats.cuh"
#include "kernels/cuda/routing.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kBlockTokens = kThreads / kWarpSize / 2;  // each has a warp for its choices, and one for its norm
constexpr int kNearChoices = 32;                        // up to so many are made in shared memory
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
__device__ void GroupRows(const Routing& routing, int32_t live_tokens, int32_t tile_tokens, int32_t* next_row) {
  const RoutingScratch& scratch = routing.scratch;
  const int32_t num_rows = live_tokens * routing.Choices();
  const auto expert_of = [&](int32_t choice) { return __ldcg(&scratch.choices[choice].expert); };
  const int32_t first_choice = threadIdx.x;  // in a small step, its only one
  const int32_t first_expert = first_choice < num_rows ? expert_of(first_choice) : 0;
  if (first_choice < num_rows) atomicAdd(&next_row[first_expert], 1);
#pragma unroll 8
  for (int32_t choice = first_choice + kThreads; choice < num_rows; choice += kThreads) {
    atomicAdd(&next_row[expert_of(choice)], 1);
  }
  __syncthreads();

  int32_t rows = 0;
  int32_t tiles = 0;
  for (int32_t first = 0; first < routing.Groups(); first += kThreads) {
    const int32_t expert = first + threadIdx.x;
    const int32_t count = expert < routing.Groups() ? next_row[expert] : 0;
    const PrefixSum row = BlockPrefixSum<kThreads>(count);
    const PrefixSum tile = BlockPrefixSum<kThreads>(CeilDiv(count, tile_tokens));
    if (count > 0) next_row[expert] = rows + row.before;
    TokenTile* next_tile = scratch.tiles + tiles + tile.before;
#pragma unroll 1
    for (int32_t done = 0; done < count; done += tile_tokens) {
      *next_tile++ = {expert, rows + row.before + done, Min(count - done, tile_tokens)};
    }
    rows += row.total;
    tiles += tile.total;
  }
  if (threadIdx.x == 0) *scratch.num_tiles = tiles;
  __syncthreads();
  const auto place = [&](int32_t choice, int32_t expert) {
    const int32_t row = atomicAdd(&next_row[expert], 1);
    scratch.choices[choice].row = row;
    scratch.row_tokens[row] = choice / routing.Choices();
  };
  if (first_choice < num_rows) place(first_choice, first_expert);
#pragma unroll 4
  for (int32_t choice = first_choice + kThreads; choice < num_rows; choice += kThreads)
    place(choice, expert_of(choice));
}

__global__ void __launch_bounds__(kThreads)
    RouteKernel(const __grid_constant__ Routing routing, DeferredNorm norm, int32_t tile_tokens) {
  extern __shared__ int32_t next_row[];  // by expert; first their counts
  __shared__ ExpertChoice near_choices[kBlockTokens][kNearChoices];
  LetNextStart();
  const int32_t live_tokens = routing.LiveTokens();
  const int64_t token = blockIdx.x * kBlockTokens + Warp() % kBlockTokens;
  for (int32_t expert = threadIdx.x; expert < routing.Groups(); expert += kThreads) next_row[expert] = 0;
  WaitForPrevious();
  const RoutingScratch& scratch = routing.scratch;
  if (token < live_tokens && Warp() < kBlockTokens) {
    ExpertChoice* choices = scratch.choices + token * routing.Choices();
    const bool is_near = routing.Choices() <= kNearChoices;
    ChooseExperts(routing, scratch.logits + token * routing.Logits(), scratch.scores + token * routing.experts,
                  is_near ? near_choices[Warp()] : choices);
    __syncwarp();
    if (is_near && Lane() < routing.Choices()) choices[Lane()] = near_choices[Warp()][Lane()];
  } else if (token < live_tokens && norm.square_sums != nullptr) {
    FinishNorm(routing, norm, token);
  }
  __syncthreads();
  if (gridDim.x == 1 || IsLastBlockToArrive(scratch.arrivals, gridDim.x)) {
    GroupRows(routing, live_tokens, tile_tokens, next_row);
  }
}

// Some of a token's choices, whose outputs are all loaded at once. Those past its last have no weight.
struct ChoiceBatch {
  static constexpr int kSize = 10;

  __device__ __forceinline__ void Load(const Routing& routing, int64_t token, int32_t first) {
    const ExpertChoice* choices = routing.scratch.choices + token * routing.Choices();
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const bool exists = first + i < routing.Choices();
      rows[i] = exists ? __ldcg(&choices[first + i].row) : -1;
      weights[i] = exists ? __ldcg(&choices[first + i].weight) : 0;
    }
  }

  __device__ __forceinline__ void AddTo(float4& sum, const Bf16* outputs, int64_t hidden) const {
    uint2 pairs[kSize];
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      pairs[i] = rows[i] >= 0 ? *reinterpret_cast<const uint2*>(outputs + rows[i] * hidden) : uint2{};
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      sum = {sum.x + weights[i] * LowFloat(pairs[i].x), sum.y + weights[i] * HighFloat(pairs[i].x),
             sum.z + weights[i] * LowFloat(pairs[i].y), sum.w + weights[i] * HighFloat(pairs[i].y)};
    }
  }

  int32_t rows[kSize];
  float weights[kSize];
};

// Thread (x, token) has four elements.
__global__ void __launch_bounds__(kAddThreads, 8)
    AddOutputsKernel(Routing routing, const Bf16* outputs, float* residual, const Bf16* next_gain, DeferredNorm next) {
  const int64_t token = blockIdx.x;
  const int32_t column = (blockIdx.y * kAddThreads + threadIdx.x) * 4;
  const bool live = token < routing.LiveTokens();
  const float4 gain = next_gain != nullptr && column < routing.hidden ? LoadFour(next_gain + column) : float4{};
  // A grouped product lets its successor start only when these are final.
  ChoiceBatch choices{};
  if (live) choices.Load(routing, token, 0);
  WaitForPrevious();
  LetNextStart();  // only now, so that the next product's blocks spread evenly: see between_products.cuh
  if (!live) return;
  float4 sum{};
  if (column < routing.hidden) {
    auto* target = reinterpret_cast<float4*>(residual + token * routing.hidden + column);
    sum = *target;
    for (int32_t next_choice = ChoiceBatch::kSize;; next_choice += ChoiceBatch::kSize) {
      choices.AddTo(sum, outputs + column, routing.hidden);
      if (next_choice >= routing.Choices()) break;
      choices.Load(routing, token, next_choice);
    }
    *target = sum;
    if (next_gain != nullptr) StoreProducts(sum, gain, 1.0F, next.scaled + token * routing.hidden + column);
  }
  if (next_gain == nullptr) return;
  const float squares = BlockReduce<kAddThreads>(SquareSum(sum), Add{});
  for (uint32_t part = threadIdx.x * gridDim.y + blockIdx.y; part < kSquareSumParts; part += kAddThreads * gridDim.y) {
    next.square_sums[token * kSquareSumParts + part] = part == blockIdx.y ? squares : 0.0F;
  }
}

__global__ void __launch_bounds__(kAddThreads) ScaleChoicesKernel(Routing routing, const float* scales) {
  LetNextStart();
  WaitForPrevious();
  const int32_t index = blockIdx.x * kAddThreads + threadIdx.x;
  if (index >= routing.LiveTokens() * routing.per_token) return;
  ExpertChoice& choice = routing.scratch.choices[index];
  choice.weight *= scales[choice.expert];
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
  const TileSize size = TileSizeFor(routing.tokens * routing.per_token, routing.experts);
  const auto tile_tokens = static_cast<int32_t>(size);
  Launch(RouteKernel,
         {dim3(CeilDiv(routing.tokens, kBlockTokens)), kThreads, routing.Groups() * sizeof(int32_t), Start::kEarly},
         stream, routing, norm != nullptr ? *norm : DeferredNorm{}, tile_tokens);
  const int32_t rows = routing.tokens * routing.Choices();
  return {routing.scratch.tiles, routing.scratch.num_tiles, Min(rows, rows / tile_tokens + routing.Groups()), size,
          routing.Groups()};
}

void ScaleChoices(const Routing& routing, const float* scales, cudaStream_t stream) {
  const dim3 grid(CeilDiv(routing.tokens * routing.per_token, kAddThreads));
  Launch(ScaleChoicesKernel, {grid, kAddThreads, 0, Start::kEarly}, stream, routing, scales);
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
