#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

// 4-bit weights as a GPU holds them. A weight is (code - zero point) * scale, and a run of a row's columns, a group,
// shares the last two. Every checkpoint's packing is turned into this one as it loads.
namespace sfi {

inline constexpr int32_t kInt4WordColumns = 8;
// A row is padded to a multiple of this many columns, which fill one TMA line. The padding has scales of zero.
inline constexpr int32_t kInt4RowMultiple = 256;
// A larger group is repeated in groups of this size.
inline constexpr int32_t kMaxInt4Group = 128;

// Where the code of a column lies in its word. Even columns are in the lower half and odd ones in the upper, so that
// one mask gives two neighbours as a pair of 16-bit numbers.
SFI_HOST_DEVICE constexpr uint32_t Int4Shift(int64_t column) {
  return static_cast<uint32_t>(column % 2 * 16 + column % kInt4WordColumns / 2 * 4);
}

SFI_HOST_DEVICE constexpr int64_t Int4RowWords(int64_t columns) {
  return RoundUp<int64_t>(columns, kInt4RowMultiple) / kInt4WordColumns;
}

// How many groups a row has room for. TMA copies them in fours.
SFI_HOST_DEVICE constexpr int64_t Int4RowGroups(int64_t columns, int64_t group_columns) {
  return RoundUp<int64_t>(RoundUp<int64_t>(columns, kInt4RowMultiple) / group_columns, 4);
}

// Read as a bf16 number, a code is 2^133 times too small, of which one product can make up for only 2^120. So kernels
// subtract the zero point from a code that is still this many times too small, and the scale makes up for the rest.
inline constexpr float kInt4Shortfall = 0x1p13F;

// Two bf16 numbers: scale * kInt4Shortfall in the upper half, and -zero point / kInt4Shortfall in the lower.
using Int4Group = uint32_t;

// MXFP4 has the same layout. A code is an e2m1 number, and a group has only its bf16 scale, in the upper half.
inline constexpr int32_t kMxfp4Group = 32;

}  // namespace sfi
