#include "kernels/cuda/between_products.cuh"
#include "kernels/cuda/head_vector.cuh"
#include "kernels/cuda/tiled_chunks.cuh"
#include "kernels/cuda/wide_piece.cuh"
#include "kernels/cuda/window_attention.h"

// A block has some of a row's columns for one KV head. In each round, each of its warps loads 16 keys and values. In a
// decode row, the warps have the same columns, and each reads only what it loaded. In a prefill, each has columns of
// its own, and reads all.
namespace sfi::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;
constexpr int kTiles = 2;
constexpr int kWarpColumns = kTiles * kTileHeads;

template <bool kPrefills>
constexpr int kBlockColumns = kWarpColumns*(kPrefills ? kAttentionWarps : 1);

// Tokens [begin, end) of a decode row or a chunk, for one KV head.
struct Queries {
  TiledChunk row;
  int32_t begin;
  int32_t end;
  int32_t kv_head;

  __device__ static Queries OfTile(const TiledChunks& prefill) {
    const TiledChunk chunk = ChunkOfTile(prefill, blockIdx.x);
    const int32_t begin = (blockIdx.x - chunk.first_tile) * kChunkTileTokens;
    return {chunk, begin, Min(begin + kChunkTileTokens, chunk.num_tokens), static_cast<int32_t>(blockIdx.y)};
  }

  __device__ Bf16* InRing(const WindowLayer& layer, int32_t position, bool value) const {
    return layer.rings + row.slot * layer.slot_elements + layer.shape.InRing(kv_head, position, value);
  }
  __device__ const Bf16* KeyOrValue(const WindowLayer& layer, int32_t position, bool value) const {
    if (position < row.first_position) return InRing(layer, position, value);
    return layer.qkv + layer.shape.InBatch(kv_head, row.first_token + position - row.first_position, value);
  }

  // Of a chunk that is longer than the ring, only the end stays.
  __device__ void PutInRing(const WindowLayer& layer) const {
    const int32_t vectors = layer.shape.head_dim / 8;
    const int32_t first = Max(begin, row.num_tokens - layer.shape.ring_tokens());
    for (int32_t i = 2 * first * vectors + threadIdx.x; i < 2 * end * vectors; i += kThreads) {
      const int32_t position = row.first_position + i / vectors / 2;
      const bool value = i / vectors % 2 == 1;
      reinterpret_cast<uint4*>(InRing(layer, position, value))[i % vectors] =
          reinterpret_cast<const uint4*>(KeyOrValue(layer, position, value))[i % vectors];
    }
  }
};

// Starts to copy the 16 tokens from `first` on, with zeros for those after `last`.
template <typename Ring>
__device__ void FetchPage(const WindowLayer& layer, const Queries& queries, int32_t first, int32_t last, char* stage) {
  const int32_t position = first + Lane() % kPageTokens;
  const Bf16* own = position <= last ? queries.KeyOrValue(layer, position, Lane() >= kPageTokens) : layer.qkv;
#pragma unroll 8
  for (int first_row = 0; first <= last && first_row < 2 * kPageTokens; first_row += kWarpSize / Ring::kRowVectors) {
    const int row = first_row + Lane() / Ring::kRowVectors;
    const int vector = Lane() % Ring::kRowVectors;
    const auto* source = reinterpret_cast<const uint4*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), row));
    CopyAsync(SharedAddress(stage) + Ring::Offset(row, vector), source + vector, first + row % kPageTokens <= last);
  }
  CommitCopies();
}

template <int kHeadDim, bool kPrefills>
__device__ void Attend(const WindowLayer& layer, const Queries& queries, int32_t share) {
  using Softmax = WarpSoftmax<kHeadDim, Bf16, kTiles>;
  using Ring = WarpRing<kHeadDim, Bf16>;
  constexpr int kRingBytes = Ring::kStages * Ring::kStageBytes;
  constexpr int kRoundTokens = kAttentionWarps * kPageTokens;
  extern __shared__ __align__(128) char shared[];
  const WindowShape& shape = layer.shape;
  const int32_t group = shape.group_size();
  const int32_t block_column = share * kBlockColumns<kPrefills>;
  const int32_t end_column = Min((queries.end - queries.begin) * group, block_column + kBlockColumns<kPrefills>);
  if (block_column >= end_column) return;
  const int32_t warp_column = block_column + (kPrefills ? Warp() * kWarpColumns : 0);
  const auto token_of = [&](int32_t column) { return queries.row.first_token + queries.begin + column / group; };
  const auto position_of = [&](int32_t column) { return queries.row.first_position + queries.begin + column / group; };
  const auto head_of = [&](int32_t column) { return queries.kv_head * group + column % group; };
  const int32_t first_key = shape.FirstVisible(position_of(block_column));
  const int32_t last_key = position_of(end_column - 1);

  const auto stage_of = [&](int warp, int32_t round) {
    return shared + warp * kRingBytes + round % Ring::kStages * Ring::kStageBytes;
  };
  const auto start_of = [&](int warp, int32_t round) { return first_key + round * kRoundTokens + warp * kPageTokens; };
  const auto fetch = [&](int32_t round) {
    FetchPage<Ring>(layer, queries, start_of(Warp(), round), last_key, stage_of(Warp(), round));
  };
  const auto meet = [] { kPrefills ? __syncthreads() : __syncwarp(); };
#pragma unroll 1
  for (int32_t round = 0; round < Ring::kStages; ++round) fetch(round);
  Softmax softmax(end_column - warp_column, [&](int own) {
    return layer.qkv + shape.QueryInBatch(head_of(warp_column + own), token_of(warp_column + own));
  });
  int32_t positions[kTiles][4];
  Softmax::ForEachLogit(
      [&](int tile, int i) { positions[tile][i] = position_of(warp_column + Softmax::ColumnOf(tile, i)); });

  for (int32_t round = 0; start_of(0, round) <= last_key; ++round) {
    WaitForWarpCopies<Ring::kStages - 1>();
    if (!kPrefills && start_of(Warp(), round) + kPageTokens > queries.row.first_position) {
      ZeroNonFiniteValues<Ring, Bf16>(stage_of(Warp(), round));
    }
    meet();
    for (int warp = kPrefills ? 0 : Warp(); warp < (kPrefills ? kAttentionWarps : Warp() + 1); ++warp) {
      const int32_t first = start_of(warp, round);
      if (first > last_key || warp_column >= end_column) break;
      typename Softmax::Logits logits;
      softmax.Multiply(stage_of(warp, round), logits);
      Softmax::ForEachLogit([&](int tile, int i) {
        const int32_t distance = positions[tile][i] - first - Softmax::TokenOf(i);
        if (distance < 0 || distance >= shape.window) logits[tile][i] = -INFINITY;
      });
      softmax.Accumulate(stage_of(warp, round), UINT32_MAX, 0, logits);
    }
    meet();
    fetch(round + Ring::kStages);
  }

  // The partial results take the place of the rings.
  constexpr int kSlices = kHeadDim / 4;
  __syncthreads();
  softmax.Store(reinterpret_cast<float*>(shared) + Warp() * kWarpColumns * kPartialFloats<kHeadDim>,
                end_column - warp_column);
  __syncthreads();
  const int slice = threadIdx.x % kSlices;
  for (int32_t column = block_column + threadIdx.x / kSlices; column < end_column; column += kThreads / kSlices) {
    MergedSlice merged;
    for (int32_t own = column - block_column; own < kAttentionWarps * kWarpColumns; own += kBlockColumns<kPrefills>) {
      const float4* part = reinterpret_cast<const float4*>(shared) + own * (kSlices + 1);
      merged.Add(part[slice], part[kSlices]);
    }
    merged.StoreNormalised(
        layer.output + (int64_t{token_of(column)} * shape.num_heads + head_of(column)) * kHeadDim + 4 * slice,
        layer.transform.sinks, head_of(column));
  }
}

// Blocks are [row][KV head][share of the columns]. A row's new tokens overwrite none that it reads.
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2)
    WindowDecodeKernel(const __grid_constant__ WindowLayer layer, Step step, int32_t shares, BetweenProducts grid) {
  const int32_t share = blockIdx.x % shares;
  const int32_t kv_head = blockIdx.x / shares % layer.shape.num_kv_heads;
  const int32_t index = blockIdx.x / shares / layer.shape.num_kv_heads;
  if (!grid.Begin() || index >= step.header->num_decode_rows) return WaitForPrevious();
  const int32_t first_token = step.spans[index].first_token;
  const StepRow& row = step.rows[first_token];
  const int32_t count = row.place.row_tokens;
  const Queries queries{{row.slot, first_token, count, row.length - 1}, 0, count, kv_head};
  WaitForPrevious();
  Attend<kHeadDim, false>(layer, queries, share);
  if (share == 0) queries.PutInRing(layer);
}

// Block (tile, KV head, share of the columns).
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads, 2)
    WindowPrefillKernel(const __grid_constant__ WindowLayer layer, const TiledChunks prefill) {
  Attend<kHeadDim, true>(layer, Queries::OfTile(prefill), blockIdx.z);
}

__global__ void __launch_bounds__(kThreads)
    FillRingsKernel(const __grid_constant__ WindowLayer layer, const TiledChunks prefill) {
  Queries::OfTile(prefill).PutInRing(layer);
}

// The query heads, the key heads, and the value heads if those are normed.
SFI_HOST_DEVICE int32_t TransformedHeads(const WindowLayer& layer) {
  return layer.shape.num_heads + layer.shape.num_kv_heads * (layer.transform.norms_values ? 2 : 1);
}

// Block (token, four heads).
template <int kHeadDim>
__global__ void __launch_bounds__(kThreads) WindowHeadsKernel(const __grid_constant__ WindowLayer layer) {
  using Vector = HeadVector<kHeadDim>;
  const HeadTransform& transform = layer.transform;
  const auto head = static_cast<int32_t>(blockIdx.y * kAttentionWarps + Warp());
  const bool is_query = head < layer.shape.num_heads;
  LetNextStart();
  const Vector gain = Vector::LoadIfAny(is_query ? transform.query_gain : transform.key_gain);
  WaitForPrevious();
  if (head >= TransformedHeads(layer)) return;
  Bf16* home = layer.qkv + layer.shape.QueryInBatch(head, blockIdx.x);
  Vector vector = Vector::Load(home);
  if (head >= layer.shape.num_heads + layer.shape.num_kv_heads) {
    vector.Normalise(transform.epsilon);
    return vector.Store(home);
  }
  const Vector rotation = Vector::LoadRotation(transform.rotations, blockIdx.x);
  if (transform.query_gain != nullptr) vector.Normalise(gain, transform.epsilon);
  vector.Rotate(rotation, transform.partial_pairs);
  if (is_query) vector.Scale(transform.QueryScale(blockIdx.x));
  vector.Store(home);
}

template <int kHeadDim>
size_t SharedBytes() {
  using Ring = WarpRing<kHeadDim, Bf16>;
  return kAttentionWarps * Max<size_t>(Ring::Stages(Gpu().code_architecture) * Ring::kStageBytes,
                                       kWarpColumns * kPartialFloats<kHeadDim> * sizeof(float));
}

}  // namespace

void PrepareWindowHeads(const WindowLayer& layer, int32_t tokens, cudaStream_t stream) {
  const dim3 grid(tokens, CeilDiv(TransformedHeads(layer), kAttentionWarps));
  WithHeadDim<kMaxWindowHeadDim>(layer.shape.head_dim, [&]<int32_t kHeadDim>() {
    Launch(WindowHeadsKernel<kHeadDim>, {grid, kThreads, 0, Start::kEarly}, stream, layer);
  });
}

void DecodeWindow(const WindowLayer& layer, const Step& step, int32_t rows, int32_t row_tokens, cudaStream_t stream) {
  const int32_t shares = CeilDiv(row_tokens * layer.shape.group_size(), kBlockColumns<false>);
  const BetweenProducts grid(rows * layer.shape.num_kv_heads * shares);
  WithHeadDim<kMaxWindowHeadDim>(layer.shape.head_dim, [&]<int32_t kHeadDim>() {
    Launch(WindowDecodeKernel<kHeadDim>, grid.Shape(kThreads, SharedBytes<kHeadDim>()), stream, layer, step, shares,
           grid);
  });
}

void PrefillWindow(const WindowLayer& layer, const TiledChunks& prefill, cudaStream_t stream) {
  const int32_t shares = CeilDiv(kChunkTileTokens * layer.shape.group_size(), kBlockColumns<true>);
  const dim3 grid(prefill.num_tiles, layer.shape.num_kv_heads, shares);
  WithHeadDim<kMaxWindowHeadDim>(layer.shape.head_dim, [&]<int32_t kHeadDim>() {
    Launch(WindowPrefillKernel<kHeadDim>, {grid, kThreads, SharedBytes<kHeadDim>()}, stream, layer, prefill);
  });
  Launch(FillRingsKernel, {dim3(prefill.num_tiles, layer.shape.num_kv_heads), kThreads}, stream, layer, prefill);
}

}  // namespace sfi::cuda
