#include <type_traits>

#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/decode_merge.cuh"
#include "kernels/cuda/decode_page_tiles.cuh"
#include "kernels/cuda/head_vector.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = kAttentionWarps * kWarpSize;

// After the rings: their barriers, the segment's vectors, then each warp's partial results.
template <int kHeadDim, typename Element>
struct SharedLayout {
  static constexpr bool kUsesTma = HasDeepPipelines(kCompiledArchitecture) && !kIsFp8<Element>;
  using Stream = std::conditional_t<kUsesTma, TilePageStream<kHeadDim>, PageStream<kHeadDim, Element>>;
  static constexpr int kMaxStages = 6;  // for any architecture, since the host sizes shared memory
  static constexpr int kBarrierBytes = kAttentionWarps * kMaxStages * sizeof(CopyBarrier);
  static_assert(!kUsesTma || Stream::kStages <= kMaxStages);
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
    return kAttentionWarps * RingBytes(architecture) + kBarrierBytes + kPartialsOffset + partials;
  }
};

// The part of a segment that one block has. A block's first is worked out while the layer's projection still runs, so
// it holds whatever would take instructions later.
template <int kHeadDim>
struct Piece {
  __device__ Piece(const DecodeLayer& layer, const RowItems& items, const Segment& own, int32_t item,
                   const KvSplit& kv_split)
      : segment(own),
        row(items.row),
        merger(layer, segment, kv_split.items_per_block, IsRefresh(row.kind)),
        recorder(layer, row, segment, /*has_first_token=*/true),
        end_item(Min(segment.end_item, kv_split.end_item)),
        newest_item(segment.first_item + row.NumListedPages() - 1) {
    const KvLayout& layout = layer.pool.layout;
    const int32_t token_heads = layer.num_heads + 2 * layout.num_kv_heads;
    const Bf16* projections = layer.qkv + int64_t{segment.row_index} * token_heads * kHeadDim;
    queries = projections + (segment.first_head + Warp()) * kHeadDim;
    if (item <= newest_item && newest_item < end_item && KeyOrValue() >= 0) {
      fresh = projections + (layer.num_heads + KeyOrValue() * layout.num_kv_heads + segment.kv_head) * kHeadDim;
      const bool is_first_tile = segment.first_head * layout.num_kv_heads == segment.kv_head * layer.num_heads;
      if (is_first_tile) fresh_page = layer.slots.ContextPages(row.slot)[(row.length - 1) / kPageTokens];
    }
    if (row.summaries > 0) {
      const int64_t cell = layout.Cell(layer.layer, row.summary_page, segment.kv_head);
      summary_item = segment.first_item + row.packed_tokens / kPageTokens;
      summary_bias = layer.pool.tags[KvLayout::TagOffset(cell, SummaryToken())].logit_bias;
    }
  }

  // The last two warps, which have the fewest queries, take the new key (0) and value (1).
  __device__ static int32_t KeyOrValue() { return Warp() - (kAttentionWarps - 2); }
  __device__ int32_t SummaryToken() const { return static_cast<uint32_t>(row.packed_tokens) % kPageTokens; }
  __device__ int32_t NewestToken() const { return static_cast<uint32_t>(row.length - 1) % kPageTokens; }

  Segment segment;
  StepRow row;
  SegmentMerger<kHeadDim> merger;
  LogitRecorder recorder;
  int32_t end_item;
  int32_t newest_item;          // the page of the token being forwarded
  const Bf16* queries;          // this warp's first, as projected
  const Bf16* fresh = nullptr;  // likewise its key or value, if the piece has the newest page
  int32_t fresh_page = -1;      // where that is cached, if by this piece
  int32_t summary_item = -1;    // the packed page that ends with a summary, if any does
  float summary_bias = 0;
};

// Norms and rotates the queries into shared memory, with a block barrier after them. The piece with the newest page
// also gets the new key and value. while_loading() is called once their loads have been issued.
template <int kHeadDim, typename Element, typename Meanwhile>
__device__ void PrepareVectors(const DecodeLayer& layer, const Piece<kHeadDim>& piece,
                               const HeadVector<kHeadDim>& query_gain, const HeadVector<kHeadDim>& key_gain,
                               Bf16* vectors, Meanwhile while_loading) {
  using Vector = HeadVector<kHeadDim>;
  using Layout = SharedLayout<kHeadDim, Element>;
  constexpr int kQueriesPerWarp = CeilDiv(kTileHeads, kAttentionWarps);
  const Segment& segment = piece.segment;
  const int warp = UniformWarp();

  Vector queries[kQueriesPerWarp];
#pragma unroll
  for (int i = 0; i < kQueriesPerWarp; ++i) {
    if (i * kAttentionWarps + warp < segment.num_heads)
      queries[i] = Vector::Load(piece.queries + i * kAttentionWarps * kHeadDim);
  }
  Vector fresh = Vector::LoadIfAny(piece.fresh);
  const Vector rotation = Vector::LoadRotation(layer.transform.rotations, segment.row_index);
  const float query_scale = layer.transform.QueryScale(segment.row_index);
  while_loading();

  const auto transform = [&](Vector& vector, const Vector& gain) {
    if (layer.transform.query_gain != nullptr) vector.Normalise(gain, layer.transform.epsilon);
    vector.Rotate(rotation, layer.transform.partial_pairs);
  };
#pragma unroll
  for (int i = 0; i < kQueriesPerWarp; ++i) {
    const int head = i * kAttentionWarps + warp;
    if (head >= segment.num_heads) break;
    transform(queries[i], query_gain);
    queries[i].Scale(query_scale);
    queries[i].Store(vectors + (Layout::kFirstQuery + head) * Layout::kVectorStride);
  }
  const bool is_key = piece.KeyOrValue() == 0;
  if (piece.fresh != nullptr) {
    if (is_key) transform(fresh, key_gain);
    if (!is_key && layer.transform.norms_values) fresh.Normalise(layer.transform.epsilon);
    Bf16* staged = vectors + piece.KeyOrValue() * Layout::kVectorStride;
    const int8_t exponent = fresh.StoreAs(reinterpret_cast<Element*>(staged));
    if (Lane() == 0) *reinterpret_cast<int8_t*>(staged + kHeadDim) = exponent;
  }
  __syncthreads();
  if (piece.fresh_page < 0) return;
  const int64_t cell = layer.pool.layout.Cell(layer.layer, piece.fresh_page, segment.kv_head);
  if (is_key) {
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

// The registers for a third block are for the Selector. `cells` is only for a TilePageStream.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kThreads, kHeadDim > 128 ? 2 : 3)
    DecodeKernel(const __grid_constant__ DecodeLayer layer, const __grid_constant__ CUtensorMap cells,
                 int32_t multiprocessors) {
  using Layout = SharedLayout<kHeadDim, Element>;
  using Stream = Layout::Stream;
  constexpr int kRingBytes = Layout::RingBytes(kCompiledArchitecture);
  extern __shared__ __align__(kTileAlignment) char shared[];
  char* barriers = shared + kAttentionWarps * kRingBytes;
  auto* vectors = reinterpret_cast<Bf16*>(barriers + Layout::kBarrierBytes);
  auto* partials = reinterpret_cast<float*>(barriers + Layout::kBarrierBytes + Layout::kPartialsOffset);
  const int warp = UniformWarp();

  LetNextStart();
  if (Layout::kUsesTma && threadIdx.x == 0) PrefetchTileMap(cells);
  const KvSplit kv_split = layer.step.kv_splits[blockIdx.x];
  const auto query_gain = HeadVector<kHeadDim>::LoadIfAny(layer.transform.query_gain);
  const auto key_gain = HeadVector<kHeadDim>::LoadIfAny(layer.transform.key_gain);
  if (kv_split.first_item == kv_split.end_item) {
    // The first blocks keep their places even when idle, so that the next kernel's spread evenly.
    if (blockIdx.x < multiprocessors) WaitForPrevious();
    return;
  }

  // Earlier steps wrote these pages, so they load while this layer's projection still runs.
  Stream pages = [&] {
    if constexpr (Layout::kUsesTma) {
      return Stream(layer, kv_split, cells, shared + warp * kRingBytes,
                    reinterpret_cast<CopyBarrier*>(barriers) + warp * Layout::kMaxStages);
    } else {
      return Stream(layer, kv_split, shared + Warp() * kRingBytes);  // not uniform: see CopyAsync
    }
  }();
  // Only a part of the ring, since the queries' loads would wait behind all that is in flight.
  pages.Start(Max(Stream::kStages / 3, 1));
  RowItems row = kv_split.first_row;
  Piece<kHeadDim> piece(layer, row, kv_split.first_segment, kv_split.first_item, kv_split);
  int32_t item = kv_split.first_item + warp;

  WaitForPrevious();

  while (true) {
    const Segment& segment = piece.segment;
    PrepareVectors<kHeadDim, Element>(layer, piece, query_gain, key_gain, vectors,
                                      [&] { pages.Start(Stream::kStages); });

    WarpSoftmax<kHeadDim, Element, 1, Stream> softmax(
        segment.num_heads, [&](int head) { return vectors + (Layout::kFirstQuery + head) * Layout::kVectorStride; });
    if (Layout::kReusesQueries) __syncthreads();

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
        piece.recorder.Record(position, logits[0]);
        softmax.Accumulate(page, mask, CandidatesInPage(piece.row, position), logits);
      }
      pages.Pop();
    }

    softmax.Store(partials + warp * segment.num_heads * kPartialFloats<kHeadDim>, segment.num_heads);
    __syncthreads();
    piece.merger.Publish(partials);
    if (piece.end_item == kv_split.end_item) return piece.merger.MergeShare();
    if (Layout::kReusesQueries) __syncthreads();
    SeekItem(layer.step, row, piece.end_item);
    piece = Piece<kHeadDim>(layer, row, SegmentOf(layer, row, piece.end_item), piece.end_item, kv_split);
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
  const bool uses_tma = HasDeepPipelines(Gpu().code_architecture) && layer.pool.type == KvType::kBf16;
  const CUtensorMap cells = uses_tma ? MapCells(layer.pool, layer.layer) : CUtensorMap{};
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    Launch(DecodeKernel<kHeadDim, Element>,
           {dim3(Gpu().multiprocessors * (may_be_long ? kLongStepBlocks : 1)), kThreads, shared_bytes, Start::kEarly},
           stream, layer, cells, Gpu().multiprocessors);
  });
}

}  // namespace sfi::cuda
