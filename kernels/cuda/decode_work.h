#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

// How decode attention divides its work among thread blocks (split-KV).
//
// A segment is one row's page list, for one tile of query heads. An item is one page of a segment. The items of all
// rows are numbered consecutively, from Step::first_item, and each block takes an equal range of them: its KvSplit. So
// a single dense row among sparse ones still keeps every SM busy.
namespace sfi::cuda {

inline constexpr int32_t kTileHeads = 8;  // query heads in one tensor-core tile; a larger group takes several

SFI_HOST_DEVICE constexpr int32_t TilesPerGroup(int32_t group_size) { return CeilDiv(group_size, kTileHeads); }

// A short step launches one block for each SM, which leaves room for the next kernel to prefetch its weights. A long
// step launches two, which reach a higher bandwidth wherever they are placed.
inline constexpr int32_t kLongStepBlocks = 2;
inline constexpr int32_t kLongStepItems = 200;  // for each multiprocessor

// A step is wide if one of its decode rows has several tokens, as a verify row does. The queries of a row in one
// segment are called its columns: the heads of its first token, then those of the next. One block takes them all.
inline constexpr int32_t kMaxColumns = 128;
inline constexpr int32_t kMaxRowTokens = 32;

// The sums of larger heads take more registers.
SFI_HOST_DEVICE constexpr int32_t MostColumns(int32_t head_dim) { return kMaxColumns * 128 / Max(head_dim, 128); }

SFI_HOST_DEVICE constexpr int32_t MostRowTokens(int32_t group_size, int32_t head_dim) {
  return Min(MostColumns(head_dim) / Min(group_size, kTileHeads), kMaxRowTokens);
}

// The number of blocks that split each segment of a wide step.
SFI_HOST_DEVICE constexpr int32_t WideBlocks(int32_t multiprocessors, int32_t segments_per_row) {
  return Max(kLongStepBlocks * multiprocessors / segments_per_row, 1);
}

// A wide step is balanced by estimated cost, in abstract units. A page costs the time to load it, or the time of its
// matrix products if the row has many columns.
inline constexpr int32_t kCopyUnits = 10;
inline constexpr int32_t kRowUnits = 16 * kCopyUnits;  // for starting a row's copies and storing its results

SFI_HOST_DEVICE constexpr int32_t UnitsPerPage(int32_t row_tokens, int32_t group_size) {
  return row_tokens * Min(group_size, kTileHeads) > kMaxColumns / 2 ? kCopyUnits * 3 / 2 : kCopyUnits;
}

struct WorkSplit {
  int32_t items_per_block;
  int32_t segment_items;  // if not zero, every segment is padded to this with empty items
};

// A block pays a few microseconds for each segment that it touches. So when the page lists are about equally long, they
// are padded until no block's range crosses the end of a segment, at the price of some imbalance.
SFI_HOST_DEVICE constexpr WorkSplit SplitWork(int32_t segments, int32_t longest_list, int32_t items, int32_t blocks) {
  constexpr int32_t kFewestItems = 4;  // one for each warp
  const int32_t even = Max(CeilDiv(items, blocks), kFewestItems);
  WorkSplit aligned{CeilDiv(segments, blocks) * longest_list, longest_list};
  if (segments <= blocks) {
    aligned.items_per_block = Max(CeilDiv(longest_list, blocks / segments), kFewestItems);
    aligned.segment_items = RoundUp(longest_list, aligned.items_per_block);
  }
  return aligned.items_per_block <= even + Min(even / 4, 16) + kFewestItems ? aligned : WorkSplit{even, 0};
}

}  // namespace sfi::cuda
