#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/instructions.cuh"

// The page loader of decode attention. Each warp looks up its pages in the page tables, and copies them asynchronously
// into its own ring buffer in shared memory.
namespace sfi::cuda {

inline constexpr int kAttentionWarps = 4;

// The segment that holds an item.
struct Segment {
  int32_t row_index;
  int32_t first_item;
  int32_t end_item;
  int32_t kv_head;
  int32_t first_head;  // of its query heads
  int32_t num_heads;

  __device__ static Segment Of(const DecodeLayer& layer, const RowItems& items_of_row, int32_t item) {
    const int32_t group = layer.num_heads / layer.pool.layout.num_kv_heads;
    const int32_t tiles = TilesPerGroup(group);
    const int32_t items = (items_of_row.end_item - items_of_row.first_item) / (layer.pool.layout.num_kv_heads * tiles);
    const int32_t index = (item - items_of_row.first_item) / items;
    const int32_t first = items_of_row.first_item + index * items;
    const int32_t in_group = index % tiles * kTileHeads;
    return {items_of_row.index,
            first,
            first + items,
            index / tiles,
            index / tiles * group + in_group,
            Min(group - in_group, kTileHeads)};
  }
};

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
__device__ inline ListedPage LookUpItem(const DecodeLayer& layer, const RowItems& items, int32_t item) {
  const Segment segment = Segment::Of(layer, items, item);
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

// A warp's own ring of pages in shared memory.
template <int kHeadDim, typename Element>
struct WarpRing {
  static constexpr int kRowVectors = kHeadDim * sizeof(Element) / 16;
  static constexpr int kCellBytes = 2 * kPageTokens * kHeadDim * sizeof(Element);
  static constexpr int kScaleBytes = kIsFp8<Element> ? kPageTokens * sizeof(TokenScales) : 0;
  static constexpr int kStageBytes = kCellBytes + kScaleBytes;
  static constexpr int Stages(int32_t architecture) {
    return Max((HasDeepPipelines(architecture) && kHeadDim <= 128 ? 24 : 16) * 1024 / kCellBytes, 1);
  }
  static constexpr int kStages = Stages(kCompiledArchitecture);

  // Where 16-byte vector `vector` of K's row (0 to 15) or V's (16 to 31) lies in a stage, clear of bank conflicts.
  __device__ static int Offset(int row, int vector) {
    return (row * kRowVectors + (vector ^ (kRowVectors >= 8 ? row % 8 : row / 2 % 4))) * 16;
  }
};

// A warp takes every kAttentionWarps-th item of its block's KvSplit. It needs no block barrier, and prefetches across
// the ends of segments. Masked tokens are filled with zeros, so that a stale NaN cannot reach a product.
template <int kHeadDim, typename Element, typename Ring = WarpRing<kHeadDim, Element>>
class PageStream : public Ring {
 public:
  using Ring::kCellBytes;
  using Ring::kRowVectors;
  using Ring::kScaleBytes;
  using Ring::kStageBytes;
  using Ring::kStages;
  using Ring::Offset;

  __device__ PageStream(const DecodeLayer& layer, const KvSplit& kv_split, char* ring)
      : layer_(layer),
        row_(kv_split.first_row),
        next_item_(kv_split.first_item + Warp()),
        end_item_(kv_split.end_item),
        ring_(ring) {
    LookAhead(next_item_);
    const int64_t first_cell = layer.pool.layout.Cell(layer.layer, 0, 0);
    cells_ = reinterpret_cast<const char*>(layer.pool.Key<Element>(first_cell, 0));
    scales_ = reinterpret_cast<const char*>(layer.pool.scales + KvLayout::TagOffset(first_cell, 0));
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) Pop();
  }

  // Waits for the oldest page.
  __device__ char* Front() const {
    WaitForWarpCopies<kStages - 1>();
    return ring_ + stage_ * kStageBytes;
  }
  __device__ uint32_t FrontMask() const { return __shfl_sync(kAllLanes, stage_mask_, stage_); }

  // Frees the oldest page's stage, and starts to copy the next page into it.
  __device__ void Pop() {
    __syncwarp();
    if (next_item_ < end_item_) {
      if (holder_ == 0) {
        cell_ = layer_.pool.layout.Cell(0, ahead_.page, ahead_.kv_head);
        mask_ = ahead_.mask;
      }
      const uint32_t mask = __shfl_sync(kAllLanes, mask_, holder_);
      const int64_t cell = __shfl_sync(kAllLanes, cell_, holder_);
      const char* source = cells_ + cell * kCellBytes + Lane() * 16;
      const uint32_t target = SharedAddress(ring_ + stage_ * kStageBytes);
      if (Lane() * 16 < kScaleBytes) {
        CopyAsync(target + kCellBytes + Lane() * 16, scales_ + cell * kScaleBytes + Lane() * 16, true, policy_);
      }
      const auto copy = [&](uint32_t tokens) {
#pragma unroll
        for (int first = 0; first < 2 * kPageTokens * kRowVectors; first += kWarpSize) {
          const int row = first / kRowVectors;
          CopyAsync(target + Offset(row + Lane() / kRowVectors, first % kRowVectors + Lane() % kRowVectors),
                    source + first * 16, (tokens >> (row % kPageTokens) & 1U) != 0, policy_);
        }
      };
      // Most pages are whole, and then take half the instructions.
      mask == (1U << kPageTokens) - 1 ? copy(UINT32_MAX) : copy(mask >> (Lane() / kRowVectors));
      if (Lane() == stage_) stage_mask_ = mask;
      if (holder_ == kWarpSize / 2) LookAhead(next_item_ + kWarpSize / 2 * kAttentionWarps);
      holder_ = (holder_ + 1) % kWarpSize;
      next_item_ += kAttentionWarps;
    }
    CommitCopies();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  // A page table lookup would queue behind all the page copies in flight. So the lanes look up 32 pages at once, long
  // before they are needed.
  __device__ void LookAhead(int32_t first_item) {
    const int32_t item = first_item + Lane() * kAttentionWarps;
    if (item >= end_item_) return;
    SeekItem(layer_.step, row_, item);
    ahead_ = LookUpItem(layer_, row_, item);
  }

  const DecodeLayer& layer_;
  RowItems row_;  // of this lane's latest look-up
  int32_t next_item_;
  int32_t end_item_;
  char* ring_;
  const char* cells_;
  const char* scales_;
  uint64_t policy_ = ReadOncePolicy();
  ListedPage ahead_{};
  uint32_t cell_ = 0;  // within the layer
  uint32_t mask_ = 0;
  int holder_ = 0;  // the lane whose cell_ and mask_ are for next_item_
  int stage_ = 0;
  uint32_t stage_mask_ = 0;  // lane i keeps that of stage i
};

}  // namespace sfi::cuda
