#pragma once

#include "kernels/cuda/decode_softmax.cuh"

// What wide_by_warpgroup.cuh and wide_by_warps.cuh share.
namespace sfi::cuda {

struct Wide {
  DecodeLayer layer;
  float* partials;  // [place][query head][kPartialFloats]

  // The index of a block's partial result for one token. It never decreases with the block or the row, so no two
  // collide.
  template <int kHeadDim>
  __device__ float4* Partial(int32_t block, int32_t token, int32_t head) const {
    const int64_t place = int64_t{block} * kMaxRowTokens + token;
    return reinterpret_cast<float4*>(partials + (place * layer.num_heads + head) * kPartialFloats<kHeadDim>);
  }
};

// The part of one row's segment that a block has.
struct Piece {
  StepRow row;  // its first token
  Segment segment;
  KvSplit kv_split;
  int32_t window_item;

  __device__ Piece(const DecodeLayer& layer, int32_t index, int32_t first_unit, int32_t end_unit) {
    const RowSpan span = layer.step.spans[index];
    row = layer.step.rows[span.first_token];
    const int32_t pages = row.NumListedPages();
    RowItems items{row, index, 0, pages * static_cast<int32_t>(gridDim.x)};
    items.row.length = row.LastLength() + 1;  // a page list leaves out its row's last token
    segment = SegmentOf(layer, items, blockIdx.x * pages);
    const int32_t page_units = (span.end_unit - span.first_unit - kRowUnits) / pages;
    const auto item_at = [&](int32_t unit) {
      return segment.first_item + Min(Max(unit - span.first_unit - kRowUnits, 0) / page_units, pages);
    };
    kv_split = {items, segment, item_at(first_unit), item_at(end_unit)};
    window_item = segment.first_item + row.PagesBeforeWindow();
  }

  __device__ int32_t NumColumns() const { return row.place.row_tokens * segment.num_heads; }
  // For a packed or echo page the result is too low. That does no harm: the causal mask still admits the page, and a
  // dense row has no such pages.
  __device__ int32_t PositionOf(int32_t item) const { return row.window_start + (item - window_item) * kPageTokens; }
  // Whether the key at `position` is later than the column's token. It needs no division.
  __device__ bool IsLater(int32_t position, int32_t column) const {
    return (position - row.length + 1) * segment.num_heads > column;
  }
  __device__ int32_t TokenOf(int32_t column) const { return row.last_token + column / segment.num_heads; }
  __device__ int32_t HeadOf(int32_t column) const { return segment.first_head + column % segment.num_heads; }
  template <int kHeadDim>
  __device__ const Bf16* Query(const DecodeLayer& layer, int32_t column) const {
    const int64_t token_vectors = layer.num_heads + 2 * layer.pool.layout.num_kv_heads;
    return layer.qkv + (TokenOf(column) * token_vectors + HeadOf(column)) * kHeadDim;
  }
  // -1 if the row has no summary.
  __device__ int32_t SummaryItem() const {
    return row.summaries > 0 ? segment.first_item + row.packed_tokens / kPageTokens : -1;
  }
  __device__ int32_t SummaryToken() const { return row.packed_tokens % kPageTokens; }
  __device__ float SummaryBias(const DecodeLayer& layer) const {
    const int64_t cell = layer.pool.layout.Cell(layer.layer, row.summary_page, segment.kv_head);
    return layer.pool.tags[KvLayout::TagOffset(cell, SummaryToken())].logit_bias;
  }
  // The first item that holds a token of this step.
  __device__ int32_t FirstNewItem() const { return window_item + (row.length - 1 - row.window_start) / kPageTokens; }
};

// Starts to load the pages that earlier steps wrote while this layer's QKV projection still runs. Returns after
// WaitForPrevious.
template <typename Stream>
__device__ Stream StartPages(const DecodeLayer& layer, const Piece& piece, char* ring) {
  const int32_t end_fetched = piece.kv_split.first_item + Stream::kStages * kAttentionWarps;
  if (Min(end_fetched, piece.kv_split.end_item) > piece.FirstNewItem()) WaitForPrevious();
  Stream pages(layer, piece.kv_split, ring);
  pages.Start(Stream::kStages);
  WaitForPrevious();
  return pages;
}

// The causal mask gives a later token the weight zero, but zero times NaN is still NaN. So a NaN in a new token's value
// is cleared. Its key still passes the NaN on to the tokens that do attend to it.
template <typename Stream, typename Element>
__device__ void ZeroNonFiniteValues(char* page) {
  constexpr Element kNonFinite = kIsFp8<Element> ? 0x7F : 0x7F80;
#pragma unroll 2
  for (int i = Lane(); i < kPageTokens * Stream::kRowVectors; i += kWarpSize) {
    char* place = page + Stream::Offset(kPageTokens + i / Stream::kRowVectors, i % Stream::kRowVectors);
    alignas(uint4) Element values[sizeof(uint4) / sizeof(Element)];
    memcpy(values, __builtin_assume_aligned(place, sizeof(uint4)), sizeof(uint4));
#pragma unroll
    for (Element& value : values) value = (value & kNonFinite) == kNonFinite ? 0 : value;
    memcpy(__builtin_assume_aligned(place, sizeof(uint4)), values, sizeof(uint4));
  }
  __syncwarp();
}

}  // namespace sfi::cuda
