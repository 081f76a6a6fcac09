#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/instructions.cuh"

// How one warp of decode attention finds its pages and brings them to shared memory.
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

  __device__ static Segment Of(const DecodeLayer& layer, int32_t num_rows, int32_t item) {
    const int32_t* first_item = layer.step.first_item;
    const int32_t row = LastAtMost(num_rows, item, [&](int32_t index) { return first_item[index]; });
    const int32_t group = layer.num_heads / layer.pool.layout.num_kv_heads;
    const int32_t tiles = TilesPerGroup(group);
    const int32_t items = (first_item[row + 1] - first_item[row]) / (layer.pool.layout.num_kv_heads * tiles);
    const int32_t index = (item - first_item[row]) / items;
    const int32_t first = first_item[row] + index * items;
    const int32_t in_group = index % tiles * kTileHeads;
    return {
        row, first, first + items, index / tiles, index / tiles * group + in_group, Min(group - in_group, kTileHeads)};
  }
};

struct ListedPage {
  uint32_t cell;  // within the layer
  uint32_t mask;  // the tokens to read from the pool: never the new one, which is not there yet
};

__device__ inline ListedPage LookUpItem(const DecodeLayer& layer, int32_t num_rows, int32_t item) {
  const Segment segment = Segment::Of(layer, num_rows, item);
  const StepRow& row = layer.step.rows[segment.row_index];
  const auto first_tokens = [](int32_t count) { return (1U << Min(count, kPageTokens)) - 1; };
  const auto listed = [&](int32_t page, uint32_t mask) {
    return ListedPage{static_cast<uint32_t>(layer.pool.layout.Cell(0, page, segment.kv_head)), mask};
  };
  int32_t index = item - segment.first_item;
  if (index < PagesFor(row.packed_tokens)) {
    return listed(layer.slots.PackedPages(row.slot)[index], first_tokens(row.packed_tokens - index * kPageTokens));
  }
  index -= PagesFor(row.packed_tokens);
  const int32_t* context = layer.slots.ContextPages(row.slot);
  if (index < row.echo_entries) {
    return listed(context[layer.step.EchoPages(segment.row_index)[index]],
                  layer.step.EchoMasks(layer.pool.layout, segment.row_index, layer.layer, segment.kv_head)[index]);
  }
  const int32_t position = row.window_start + (index - row.echo_entries) * kPageTokens;
  if (position >= row.length) return {};
  return listed(context[position / kPageTokens], first_tokens(row.length - 1 - position));
}

// A warp takes every kAttentionWarps-th item of its block's stretch. The ring is its own, so it needs no block barrier,
// and it runs ahead across the ends of segments. Masked tokens arrive as zeros: a stale NaN must not reach a product.
template <int kHeadDim, typename Element>
class PageStream {
 public:
  static constexpr int kRowVectors = kHeadDim * sizeof(Element) / 16;
  static constexpr int kCellBytes = 2 * kPageTokens * kHeadDim * sizeof(Element);
  static constexpr int kScaleBytes = kIsFp8<Element> ? kPageTokens * sizeof(TokenScales) : 0;
  static constexpr int kStageBytes = kCellBytes + kScaleBytes;
  static constexpr int Stages(int32_t architecture) {
    return (HasDeepPipelines(architecture) ? 24 : 16) * 1024 / kCellBytes;
  }
  static constexpr int kStages = Stages(kCompiledArchitecture);

  // Where 16-byte vector `vector` of K's row (0 to 15) or V's (16 to 31) lies in a stage, clear of bank conflicts.
  __device__ static int Offset(int row, int vector) {
    return (row * kRowVectors + (vector ^ (kRowVectors >= 8 ? row % 8 : row / 2 % 4))) * 16;
  }

  __device__ PageStream(const DecodeLayer& layer, int32_t num_rows, int32_t first_item, int32_t end_item, char* ring)
      : layer_(layer), num_rows_(num_rows), next_item_(first_item), end_item_(end_item), ring_(ring) {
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

  // Drops it, and starts to copy another in its place.
  __device__ void Pop() {
    __syncwarp();
    if (next_item_ < end_item_) {
      // A look-up is a chain of loads, so the lanes do those of the next 32 pages at once.
      if (holder_ == 0) {
        const int32_t item = next_item_ + Lane() * kAttentionWarps;
        if (item < end_item_) ahead_ = LookUpItem(layer_, num_rows_, item);
      }
      const uint32_t mask = __shfl_sync(kAllLanes, ahead_.mask, holder_);
      const int64_t cell = __shfl_sync(kAllLanes, ahead_.cell, holder_);
      const char* source = cells_ + cell * kCellBytes + Lane() * 16;
      const uint32_t target = SharedAddress(ring_ + stage_ * kStageBytes);
      if (Lane() * 16 < kScaleBytes) {
        CopyAsync(target + kCellBytes + Lane() * 16, scales_ + cell * kScaleBytes + Lane() * 16, true, policy_);
      }
      constexpr int kRowsAtOnce = kWarpSize / kRowVectors;
      const uint32_t own_mask = mask >> (Lane() / kRowVectors);
#pragma unroll
      for (int row = 0; row < 2 * kPageTokens; row += kRowsAtOnce) {
        CopyAsync(target + Offset(row + Lane() / kRowVectors, Lane() % kRowVectors), source + row * kRowVectors * 16,
                  (own_mask >> (row % kPageTokens) & 1U) != 0, policy_);
      }
      if (Lane() == stage_) stage_mask_ = mask;
      holder_ = (holder_ + 1) % kWarpSize;
      next_item_ += kAttentionWarps;
    }
    CommitCopies();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  const DecodeLayer& layer_;
  int32_t num_rows_;
  int32_t next_item_;
  int32_t end_item_;
  char* ring_;
  const char* cells_;
  const char* scales_;
  uint64_t policy_ = ReadOncePolicy();
  ListedPage ahead_{};
  int holder_ = 0;  // the lane whose ahead_ is for next_item_
  int stage_ = 0;
  uint32_t stage_mask_ = 0;  // lane i keeps that of stage i
};

}  // namespace sfi::cuda
