#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/decode_attention.h"

// Which pages a warp of decode attention reads: its work items, looked up in the page tables.
namespace sfi::cuda {

inline constexpr int kAttentionWarps = 4;
inline constexpr uint32_t kWholePage = (1U << kPageTokens) - 1;  // as a mask of tokens

__device__ inline Segment SegmentOf(const DecodeLayer& layer, const RowItems& items, int32_t item) {
  return Segment::Of(items, item, layer.pool.layout.num_kv_heads, layer.num_heads / layer.pool.layout.num_kv_heads);
}

// Moves forward to the row that holds `item`.
__device__ inline void SeekItem(const Step& step, RowItems& items, int32_t item) {
  if (item < items.end_item) return;
  do {
    ++items.index;
    items.first_item = items.end_item;
    items.end_item = step.first_item[items.index + 1];
    items.row = step.rows[items.index];
  } while (item >= items.end_item);
}

struct ListedPage {
  int32_t page;
  int32_t kv_head;
  uint32_t mask;  // the tokens to read from the pool: never the new one, which is not there yet
};

// This only issues loads and uses none of their results, so the warp does not stall here.
__device__ inline ListedPage LookUpItem(const DecodeLayer& layer, const RowItems& items, const Segment& segment,
                                        int32_t item) {
  const StepRow& row = items.row;
  const auto first_tokens = [](int32_t count) { return (1U << Min(Max(count, 0), kPageTokens)) - 1; };
  const int32_t index = item - segment.first_item;
  const int32_t packed_places = row.packed_tokens + row.summaries;
  const int32_t entry = index - PagesFor(packed_places);
  const int32_t position = row.window_start + (entry - row.echo_entries) * kPageTokens;
  const int32_t* page = layer.slots.ContextPages(row.slot) + Min(position, row.length - 1) / kPageTokens;
  uint32_t mask = first_tokens(row.length - 1 - position);
  if (entry < 0) {
    page = layer.slots.PackedPages(row.slot) + index;
    mask = first_tokens(packed_places - index * kPageTokens);
  } else if (entry < row.echo_entries) {
    page = layer.step.EchoPoolPages(items.index) + entry;
    mask = layer.step.EchoMasks(layer.pool.layout, items.index, layer.layer, segment.kv_head)[entry];
  }
  return {*page, segment.kv_head, mask};
}

struct MaskedCell {
  uint32_t cell;  // within the layer
  uint32_t mask;  // see ListedPage
};

// A warp takes every kAttentionWarps-th item of its block's KvSplit. The whole warp calls each method.
class PageList {
 public:
  __device__ PageList(const DecodeLayer& layer, const KvSplit& kv_split)
      : layer_(layer),
        row_(kv_split.first_row),
        next_item_(kv_split.first_item + UniformWarp()),
        end_item_(kv_split.end_item) {
    const int32_t item = next_item_ + Lane() * kAttentionWarps;
    if (kv_split.first_segment.end_item < end_item_) {
      LookAhead(next_item_);
    } else if (item < end_item_) {  // the usual case, which starts the first copy sooner
      ahead_ = LookUpItem(layer, row_, kv_split.first_segment, item);
    }
  }

  __device__ bool HasNext() const { return next_item_ < end_item_; }

  // Calls start_copy(MaskedCell) for the next item.
  template <typename StartCopy>
  __device__ void TakeNext(StartCopy start_copy) {
    if (holder_ == 0)
      own_ = {static_cast<uint32_t>(layer_.pool.layout.Cell(0, ahead_.page, ahead_.kv_head)), ahead_.mask};
    start_copy(MaskedCell{__shfl_sync(kAllLanes, own_.cell, holder_), __shfl_sync(kAllLanes, own_.mask, holder_)});
    if (holder_ == kWarpSize / 2) LookAhead(next_item_ + kWarpSize / 2 * kAttentionWarps);
    holder_ = (holder_ + 1) % kWarpSize;
    next_item_ += kAttentionWarps;
  }

 private:
  // A page table lookup would queue behind all the page copies in flight. So the lanes look up 32 pages at once, long
  // before they are needed.
  __device__ void LookAhead(int32_t first_item) {
    const int32_t item = first_item + Lane() * kAttentionWarps;
    if (item >= end_item_) return;
    SeekItem(layer_.step, row_, item);
    ahead_ = LookUpItem(layer_, row_, SegmentOf(layer_, row_, item), item);
  }

  const DecodeLayer& layer_;
  RowItems row_;  // of this lane's latest look-up
  int32_t next_item_;
  int32_t end_item_;
  ListedPage ahead_{};
  MaskedCell own_{};
  uint32_t holder_ = 0;  // the lane whose own_ is for next_item_
};

}  // namespace sfi::cuda
