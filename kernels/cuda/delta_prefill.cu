#include "kernels/cuda/delta_token.cuh"
#include "kernels/cuda/tiled_chunks.cuh"

// The chunked form of the delta rule. Within a tile, let G be the running sum of log decays, D[t][s] = e^(G[t] - G[s]),
// and S the state at its start. Then, with a row for each token:
//
//   solution = (I + beta * D * K K', below the diagonal)^-1 * beta, by column
//   mixing   = D * Q K', on and below the diagonal
//   changes  = solution (V - e^G K S)
//   reads    = e^G Q S + mixing changes
//   S        = e^G[last] S + K' (D[last] changes)
//
// The first two do not depend on S, so one kernel makes them for all tiles at once. A second goes through a chunk's
// tiles in order, and a third norms and gates the reads.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTokens = kChunkTileTokens;
constexpr int kTileVectors = sizeof(DeltaTile) / sizeof(uint4);
constexpr int kStages = 3;
constexpr int kScanBlocks = kDeltaHeadDim / 16 / kWarps;  // of one head
static_assert(kTokens == kWarpSize);

__device__ DeltaState& StateOf(const DeltaLayer& layer, const TiledChunk& chunk, int32_t head) {
  return layer.states[int64_t{chunk.slot} * layer.slot_heads + head];
}

// Of the chunk's token `index`, which may lie before it. Null before the start of the text.
__device__ const Bf16* InputOf(const DeltaLayer& layer, const TiledChunk& chunk, int32_t head, int32_t index,
                               int part) {
  if (index >= 0) return ProjectedPart(layer, chunk.first_token + index, part, head);
  return chunk.first_position == 0 ? nullptr : StateOf(layer, chunk, head).tail[kDeltaTail + index].parts[part];
}

// The sums of a warp's product with 16 rows and 8 * kTiles columns.
template <int kTiles>
struct Sums {
  __device__ static int Row(int i) { return Lane() / 4 + i / 2 * 8; }
  __device__ static int Column(int tile, int i) { return tile * 8 + Lane() % 4 * 2 + i % 2; }

  // Calls use(sum, row, column).
  template <typename Use>
  __device__ __forceinline__ void ForEach(Use use) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) use(at[i / 4][i % 4], Row(i % 4), Column(i / 4, i % 4));
  }

  // Sixteen of its columns, as the left side of another product.
  __device__ __forceinline__ uint4 AsLeft(int step) const {
    const auto& [a, b, c, d] = at[2 * step];
    const auto& [e, f, g, h] = at[2 * step + 1];
    return {PackBf16(a, b), PackBf16(c, d), PackBf16(e, f), PackBf16(g, h)};
  }

  // Adds `left` times 16 columns of `right`, which has a row for each of our columns.
  template <int kWidth>
  __device__ __forceinline__ void AddDots(uint4 left, const Bf16 (*right)[kWidth], int step) {
#pragma unroll
    for (int pair = 0; pair < kTiles / 2; ++pair) {
      const uint4 b =
          LoadMatrices(SharedAddress(&right[pair * 16 + Lane() / 16 * 8 + Lane() % 8][step * 16 + Lane() / 8 % 2 * 8]));
      MultiplyAdd(at[2 * pair], left, b.x, b.y);
      MultiplyAdd(at[2 * pair + 1], left, b.z, b.w);
    }
  }

  // Adds `left` times 16 rows of `right`, whose columns are ours.
  template <int kWidth>
  __device__ __forceinline__ void AddRows(uint4 left, const Bf16 (*right)[kWidth], int step) {
#pragma unroll
    for (int pair = 0; pair < kTiles / 2; ++pair) {
      const uint4 b =
          LoadMatricesTransposed(SharedAddress(&right[step * 16 + Lane() % 16][pair * 16 + Lane() / 16 * 8]));
      MultiplyAdd(at[2 * pair], left, b.x, b.y);
      MultiplyAdd(at[2 * pair + 1], left, b.z, b.w);
    }
  }

  float at[kTiles][4] = {};
};

using ByToken = Sums<kTokens / 8>;

// Block (tile, value head). Tokens past the chunk's end are zero, and change nothing.
__global__ void __launch_bounds__(kThreads)
    PrepareTilesKernel(const __grid_constant__ DeltaLayer layer, const TiledChunks prefill, DeltaTile* tiles) {
  __shared__ DeltaTile tile;
  __shared__ float betas[kTokens];
  __shared__ float overlaps[kTokens][kTokens];
  const auto index = static_cast<int32_t>(blockIdx.x);
  const auto head = static_cast<int32_t>(blockIdx.y);
  const TiledChunk chunk = ChunkOfTile(prefill, index);
  const int32_t first = (index - chunk.first_tile) * kTokens;

  // A warp has neighbouring tokens, so it loads each input once, and all of them together.
  constexpr int kWarpTokens = kTokens / kWarps;
  const int32_t own_first = first + Warp() * kWarpTokens;
#pragma unroll 1
  for (int part = 0; part < kDeltaParts; ++part) {
    const Bf16* projected = ProjectedPart(layer, chunk.first_token, part, head);
    uint2 shares[kDeltaTail + kWarpTokens];
#pragma unroll
    for (int i = 0; i < kDeltaTail + kWarpTokens; ++i) {
      const int32_t token = Min(own_first + i - kDeltaTail, chunk.num_tokens - 1);
      shares[i] = LoadShare(i < kDeltaTail && token < 0 ? InputOf(layer, chunk, head, token, part)
                                                        : projected + int64_t{token} * layer.shape.projection_width());
    }
    const LaneTaps taps = LaneTaps::Load(TapsOf(layer, part, head));
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const float4 values = Activate(taps, part, [&](int back) { return shares[kDeltaTail + i - back]; });
      StoreProducts(own_first + i < chunk.num_tokens ? values : float4{}, {1, 1, 1, 1}, 1,
                    &tile.parts[part][own_first - first + i][4 * Lane()]);
    }
  }
  if (Warp() == 0) {
    const int32_t own = first + Lane();
    const DeltaGates gates = own < chunk.num_tokens ? GatesOf(layer, chunk.first_token + own, head) : DeltaGates{};
    float sum = gates.log_decay;
#pragma unroll
    for (int distance = 1; distance < kWarpSize; distance *= 2) {
      const float earlier = __shfl_up_sync(kAllLanes, sum, distance);
      sum += Lane() >= distance ? earlier : 0;
    }
    tile.log_decays[Lane()] = sum;
    betas[Lane()] = gates.beta;
  }
  __syncthreads();

  // Two warps multiply the queries with the keys, and two the keys with themselves.
  const int part = Warp() / 2;
  const int first_row = Warp() % 2 * 16;
  ByToken dots;
#pragma unroll
  for (int step = 0; step < kDeltaHeadDim / 16; ++step) {
    dots.AddDots(LoadMatrices(SharedAddress(&tile.parts[part][first_row + Lane() % 16][step * 16 + Lane() / 16 * 8])),
                 tile.parts[1], step);
  }
  dots.ForEach([&](float dot, int row, int s) {
    const int t = first_row + row;
    const float decayed = s <= t ? dot * __expf(tile.log_decays[t] - tile.log_decays[s]) : 0;
    if (part == 0) tile.mixing[t][s] = ToBf16(decayed);
    if (part == 1) overlaps[t][s] = betas[t] * decayed;
  });
  __syncthreads();

  if (Warp() == 0) {  // forward substitution, with a lane for each column
    float column[kTokens];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      column[t] = t == Lane() ? betas[t] : 0;
#pragma unroll
      for (int s = 0; s < t; ++s) column[t] -= overlaps[t][s] * column[s];
      tile.solution[t][Lane()] = ToBf16(column[t]);
    }
  }
  __syncthreads();
  auto* target = reinterpret_cast<uint4*>(tiles + int64_t{index} * gridDim.y + head);
  for (int i = threadIdx.x; i < kTileVectors; i += kThreads) target[i] = reinterpret_cast<const uint4*>(&tile)[i];
}

// One warp's 16 value dimensions of the state. They are the rows of all its products, so that each result is already
// laid out as the next product's left side.
class StateRows {
 public:
  __device__ StateRows(DeltaState& state, int first_dimension, bool begins_text)
      : home_(state.matrix + first_dimension), first_dimension_(first_dimension) {
    if (!begins_text) state_.ForEach([&](float& sum, int row, int column) { sum = home_[row][column]; });
  }

  // Returns the tile's reads.
  __device__ __forceinline__ ByToken Advance(const DeltaTile& tile) {
    const auto& [queries, keys, values] = tile.parts;
    ByToken reads;
    ByToken errors;
#pragma unroll
    for (int step = 0; step < kDeltaHeadDim / 16; ++step) {
      const uint4 left = state_.AsLeft(step);
      errors.AddDots(left, keys, step);
      reads.AddDots(left, queries, step);
    }
    errors.ForEach([&](float& sum, int row, int t) {
      sum = ToFloat(values[t][first_dimension_ + row]) - __expf(tile.log_decays[t]) * sum;
    });
    reads.ForEach([&](float& sum, int, int t) { sum *= __expf(tile.log_decays[t]); });
    ByToken changes;
#pragma unroll
    for (int step = 0; step < kTokens / 16; ++step) changes.AddDots(errors.AsLeft(step), tile.solution, step);
#pragma unroll
    for (int step = 0; step < kTokens / 16; ++step) reads.AddDots(changes.AsLeft(step), tile.mixing, step);

    const float whole = tile.log_decays[kTokens - 1];
    changes.ForEach([&](float& sum, int, int t) { sum *= __expf(whole - tile.log_decays[t]); });
    state_.ForEach([decay = __expf(whole)](float& sum, int, int) { sum *= decay; });
#pragma unroll
    for (int step = 0; step < kTokens / 16; ++step) state_.AddRows(changes.AsLeft(step), keys, step);
    return reads;
  }

  __device__ void Store() {
    state_.ForEach([&](float sum, int row, int column) { home_[row][column] = sum; });
  }

 private:
  float (*home_)[kDeltaHeadDim];
  int first_dimension_;
  Sums<kDeltaHeadDim / 8> state_;
};

// Block (share of the value dimensions, value head, chunk).
__global__ void __launch_bounds__(kThreads)
    ScanTilesKernel(const __grid_constant__ DeltaLayer layer, const TiledChunks prefill, DeltaTile* tiles) {
  extern __shared__ DeltaTile ring[];
  const auto head = static_cast<int32_t>(blockIdx.y);
  const TiledChunk chunk = prefill.chunks[blockIdx.z];
  const int32_t num_tiles = CeilDiv(chunk.num_tokens, kTokens);
  const auto fetch = [&](int32_t index) {
    const auto* source = reinterpret_cast<const uint4*>(tiles + int64_t{chunk.first_tile + index} * gridDim.y + head);
    for (int i = threadIdx.x; index < num_tiles && i < kTileVectors; i += kThreads) {
      CopyAsync(SharedAddress(&ring[index % kStages]) + i * sizeof(uint4), source + i, true);
    }
    CommitCopies();
  };
  for (int32_t index = 0; index < kStages - 1; ++index) fetch(index);
  const int first_dimension = (blockIdx.x * kWarps + Warp()) * 16;
  DeltaState& state = StateOf(layer, chunk, head);
  StateRows rows(state, first_dimension, chunk.first_position == 0);

  for (int32_t index = 0; index < num_tiles; ++index) {
    WaitForWarpCopies<kStages - 2>();
    __syncthreads();
    fetch(index + kStages - 1);
    const ByToken reads = rows.Advance(ring[index % kStages]);
#pragma unroll
    for (int i = 0; i < 2 * kTokens / 8; ++i) {  // an 8 x 8 block at a time
      const float* pair = reads.at[i / 2] + i % 2 * 2;
      const uint32_t dimensions = TransposeMatrix(PackBf16(pair[0], pair[1]));
      const int32_t token = index * kTokens + i / 2 * 8 + Lane() / 4;
      if (token >= chunk.num_tokens) continue;
      Bf16* output = OutputOf(layer, chunk.first_token + token, head) + first_dimension + i % 2 * 8;
      reinterpret_cast<uint32_t*>(output)[Lane() % 4] = dimensions;
    }
  }
  rows.Store();

  // In order, since a short chunk keeps some of the old tail.
  for (int i = 0; blockIdx.x == 0 && Warp() == 0 && i < kDeltaTail; ++i) {
    const int32_t index = chunk.num_tokens - kDeltaTail + i;
    CarriedInput::Load([&](int part) { return InputOf(layer, chunk, head, index, part); }).Store(state.tail[i]);
  }
}

// A block for each token, and a warp for each of its heads in turn.
__global__ void __launch_bounds__(kThreads)
    NormReadsKernel(const __grid_constant__ DeltaLayer layer, int32_t first_token) {
  const int64_t token = first_token + blockIdx.x;
#pragma unroll 4
  for (int32_t head = Warp(); head < layer.shape.value_heads; head += kWarps) {
    WriteOutput(layer, token, head, LoadFour(OutputOf(layer, token, head) + 4 * Lane()),
                ProjectedPart(layer, token, 3, head), layer.weights.norm);
  }
}

}  // namespace

void PrefillDeltaNet(const DeltaLayer& layer, const TiledChunks& prefill, DeltaTile* tiles, cudaStream_t stream) {
  const int32_t heads = layer.shape.value_heads;
  Launch(PrepareTilesKernel, {dim3(prefill.num_tiles, heads), kThreads}, stream, layer, prefill, tiles);
  Launch(ScanTilesKernel, {dim3(kScanBlocks, heads, prefill.num_chunks), kThreads, kStages * sizeof(DeltaTile)}, stream,
         layer, prefill, tiles);
  Launch(NormReadsKernel, {dim3(prefill.num_tokens), kThreads}, stream, layer, prefill.first_token);
}

}  // namespace sfi::cuda
