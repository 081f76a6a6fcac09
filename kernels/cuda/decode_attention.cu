#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/decode_merge.cuh"
#include "kernels/cuda/head_vector.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;

// After the rings: the segment's vectors, then each warp's partial results.
template <int kHeadDim, typename Element>
struct SharedLayout {
  using Stream = PageStream<kHeadDim, Element>;
  static constexpr int kVectorStride = kHeadDim + 8;  // padded against bank conflicts
  // The new key and value come first, as the cache holds them, each with its exponent after it. The queries follow.
  static constexpr int kFirstQuery = 2;
  // With the largest heads, the partial results overwrite the queries, or GPUs with 99 KiB would have no room.
  static constexpr bool kReusesQueries = kHeadDim > 128;
  static constexpr int kVectorBytes = kVectorStride * sizeof(Bf16);
  static constexpr int kPartialsOffset = (kFirstQuery + (kReusesQueries ? 0 : kTileHeads)) * kVectorBytes;

  static constexpr int RingBytes(int32_t architecture) { return Stream::Stages(architecture) * Stream::kStageBytes; }
  static constexpr size_t Bytes(int32_t architecture, int32_t group) {
    const size_t partials = kAttentionWarps * Min(group, kTileHeads) * kPartialFloats<kHeadDim> * sizeof(float);
    return kAttentionWarps * RingBytes(architecture) + kPartialsOffset + partials;
  }
};

// The part of a segment that one block has.
struct Piece {
  Segment segment;
  StepRow row;
  int32_t end_item;
  int32_t newest_item;  // the page of the token being forwarded
  int32_t newest_page;
  bool has_newest;
  int32_t summary_item = -1;  // the packed page that ends with a summary, if any does
  float summary_bias = 0;

  __device__ static Piece From(const DecodeLayer& layer, const RowItems& items, int32_t item, int32_t block_end) {
    Piece piece;
    piece.segment = Segment::Of(layer, items, item);
    piece.row = items.row;
    piece.end_item = Min(piece.segment.end_item, block_end);
    piece.newest_item = piece.segment.first_item + piece.row.NumListedPages() - 1;
    piece.newest_page = layer.slots.ContextPages(piece.row.slot)[(piece.row.length - 1) / kPageTokens];
    piece.has_newest = item <= piece.newest_item && piece.newest_item < piece.end_item;
    if (piece.row.summaries > 0) {
      const int64_t cell = layer.pool.layout.Cell(layer.layer, piece.row.summary_page, piece.segment.kv_head);
      piece.summary_item = piece.segment.first_item + piece.row.packed_tokens / kPageTokens;
      piece.summary_bias = layer.pool.tags[KvLayout::TagOffset(cell, piece.SummaryToken())].logit_bias;
    }
    return piece;
  }
  __device__ int32_t SummaryToken() const { return row.packed_tokens % kPageTokens; }
  __device__ int32_t NewestToken() const { return (row.length - 1) % kPageTokens; }
};

// Norms and rotates the queries into shared memory. The piece with the newest page also gets the new key and value.
template <int kHeadDim, typename Element>
__device__ void PrepareVectors(const DecodeLayer& layer, const Piece& piece, const HeadVector<kHeadDim>& query_gain,
                               const HeadVector<kHeadDim>& key_gain, Bf16* vectors) {
  using Vector = HeadVector<kHeadDim>;
  using Layout = SharedLayout<kHeadDim, Element>;
  constexpr int kQueriesPerWarp = CeilDiv(kTileHeads, kAttentionWarps);
  const Segment& segment = piece.segment;
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  const Bf16* projections = layer.qkv + int64_t{segment.row_index} * (layer.num_heads + 2 * kv_heads) * kHeadDim;
  // The last two warps, which have the fewest queries, take the key and the value.
  const int32_t key_or_value = piece.has_newest ? Warp() - (kAttentionWarps - 2) : -1;

  const Vector rotation = Vector::LoadRotation(layer.transform.rotations, segment.row_index);
  const float query_scale = layer.transform.QueryScale(segment.row_index);
  Vector queries[kQueriesPerWarp];
#pragma unroll
  for (int i = 0; i < kQueriesPerWarp; ++i) {
    const int head = i * kAttentionWarps + Warp();
    if (head < segment.num_heads) queries[i] = Vector::Load(projections + (segment.first_head + head) * kHeadDim);
  }
  Vector fresh;
  if (key_or_value >= 0) {
    fresh = Vector::Load(projections + (layer.num_heads + key_or_value * kv_heads + segment.kv_head) * kHeadDim);
  }

  const auto transform = [&](Vector& vector, const Vector& gain) {
    if (layer.transform.query_gain != nullptr) vector.Normalise(gain, layer.transform.epsilon);
    vector.Rotate(rotation, layer.transform.partial_pairs);
  };
#pragma unroll
  for (int i = 0; i < kQueriesPerWarp; ++i) {
    const int head = i * kAttentionWarps + Warp();
    if (head >= segment.num_heads) break;
    transform(queries[i], query_gain);
    queries[i].Scale(query_scale);
    queries[i].Store(vectors + (Layout::kFirstQuery + head) * Layout::kVectorStride);
  }
  if (key_or_value < 0) return;
  if (key_or_value == 0) transform(fresh, key_gain);
  if (key_or_value == 1 && layer.transform.norms_values) fresh.Normalise(layer.transform.epsilon);
  Bf16* staged = vectors + key_or_value * Layout::kVectorStride;
  const int8_t exponent = fresh.StoreAs(reinterpret_cast<Element*>(staged));
  if (Lane() == 0) *reinterpret_cast<int8_t*>(staged + kHeadDim) = exponent;
  if (segment.first_head != segment.kv_head * (layer.num_heads / kv_heads)) return;  // the group's first tile writes
  const int64_t cell = layer.pool.layout.Cell(layer.layer, piece.newest_page, segment.kv_head);
  if (key_or_value == 0) {
    CacheKey<Element>(fresh, layer.pool, cell, piece.NewestToken());
  } else {
    CacheValue<Element>(fresh, layer.pool, cell, piece.NewestToken());
  }
}

template <int kHeadDim, typename Element>
__device__ void PutNewestInPage(const Bf16* vectors, int32_t token, char* page) {
  using Layout = SharedLayout<kHeadDim, Element>;
  using Stream = Layout::Stream;
  for (int i = Lane(); i < 2 * Stream::kRowVectors; i += kWarpSize) {
    const int key_or_value = i / Stream::kRowVectors;
    const int vector = i % Stream::kRowVectors;
    const Bf16* staged = vectors + key_or_value * Layout::kVectorStride;
    *reinterpret_cast<uint4*>(page + Stream::Offset(key_or_value * kPageTokens + token, vector)) =
        reinterpret_cast<const uint4*>(staged)[vector];
    if (kIsFp8<Element> && vector == 0) {
      TokenScales& scales = reinterpret_cast<TokenScales*>(page + Stream::kCellBytes)[token];
      (key_or_value == 0 ? scales.key_exponent : scales.value_exponent) =
          *reinterpret_cast<const int8_t*>(staged + kHeadDim);
    }
  }
  __syncwarp();
}

// The registers for a third block are for the Selector.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kThreads, kHeadDim > 128 ? 2 : 3)
    DecodeKernel(const __grid_constant__ DecodeLayer layer, int32_t multiprocessors) {
  using Layout = SharedLayout<kHeadDim, Element>;
  constexpr int kRingBytes = Layout::RingBytes(kCompiledArchitecture);
  extern __shared__ __align__(128) char shared[];
  auto* vectors = reinterpret_cast<Bf16*>(shared + kAttentionWarps * kRingBytes);
  auto* partials = reinterpret_cast<float*>(shared + kAttentionWarps * kRingBytes + Layout::kPartialsOffset);

  LetNextStart();
  const KvSplit kv_split = layer.step.kv_splits[blockIdx.x];
  const auto query_gain = HeadVector<kHeadDim>::LoadIfAny(layer.transform.query_gain);
  const auto key_gain = HeadVector<kHeadDim>::LoadIfAny(layer.transform.key_gain);
  if (kv_split.first_item == kv_split.end_item) {
    // The first blocks keep their places even when idle, so that the next kernel's spread evenly.
    if (blockIdx.x < multiprocessors) WaitForPrevious();
    return;
  }

  // Earlier steps wrote these pages, so they load while this layer's projection still runs.
  RowItems row = kv_split.first_row;
  Piece piece = Piece::From(layer, row, kv_split.first_item, kv_split.end_item);
  PageStream<kHeadDim, Element> pages(layer, kv_split, shared + Warp() * kRingBytes);
  int32_t item = kv_split.first_item + Warp();

  WaitForPrevious();

  while (true) {
    const Segment& segment = piece.segment;
    PrepareVectors<kHeadDim, Element>(layer, piece, query_gain, key_gain, vectors);
    __syncthreads();

    WarpSoftmax<kHeadDim, Element> softmax(
        segment.num_heads, [&](int head) { return vectors + (Layout::kFirstQuery + head) * Layout::kVectorStride; });
    if (Layout::kReusesQueries) __syncthreads();
    const LogitRecorder recorder(layer, piece.row, segment, /*has_first_token=*/true);

    for (; item < piece.end_item; item += kAttentionWarps) {
      char* page = pages.Front();
      uint32_t mask = pages.FrontMask();
      if (item == piece.newest_item) {
        PutNewestInPage<kHeadDim, Element>(vectors, piece.NewestToken(), page);
        mask |= 1U << piece.NewestToken();
      }
      if (mask != 0) {
        const int32_t position = (item - segment.first_item) * kPageTokens;  // if the row selects
        float logits[1][4];
        softmax.Multiply(page, logits);
        if (item == piece.summary_item) softmax.AddBias(piece.SummaryToken(), piece.summary_bias, logits);
        recorder.Record(position, logits[0]);
        softmax.Accumulate(page, mask, CandidatesInPage(piece.row, position), logits);
      }
      pages.Pop();
    }

    softmax.Store(partials + Warp() * segment.num_heads * kPartialFloats<kHeadDim>, segment.num_heads);
    __syncthreads();
    const SegmentMerger<kHeadDim> merger(layer, segment, kv_split.items_per_block);
    merger.Publish(partials);
    if (piece.end_item == kv_split.end_item) return merger.MergeShare();
    if (Layout::kReusesQueries) __syncthreads();
    SeekItem(layer.step, row, piece.end_item);
    piece = Piece::From(layer, row, piece.end_item, kv_split.end_item);
  }
}

}  // namespace

size_t DecodeSharedBytes(const KvPool& pool, int32_t num_heads) {
  size_t bytes = 0;
  WithPoolFormat(pool, [&]<int kHeadDim, typename Element>() {
    bytes = SharedLayout<kHeadDim, Element>::Bytes(Gpu().code_architecture, num_heads / pool.layout.num_kv_heads);
  });
  return bytes;
}

void DecodeAttention(const DecodeLayer& layer, bool may_be_long, cudaStream_t stream) {
  const size_t shared_bytes = DecodeSharedBytes(layer.pool, layer.num_heads);
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    Launch(DecodeKernel<kHeadDim, Element>,
           {dim3(Gpu().multiprocessors * (may_be_long ? kLongStepBlocks : 1)), kThreads, shared_bytes, Start::kEarly},
           stream, layer, Gpu().multiprocessors);
  });
}

}  // namespace sfi::cuda
