#include "kernels/cuda/prefill_split.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <ranges>

#include "kernels/cuda/prefill_tiles.h"

namespace sfi::cuda {
namespace {

// Times are in KV tokens of one tile, of which Hopper does about 70 in a microsecond.
constexpr int64_t kSplitOverhead = 1536;  // three more launches
constexpr int64_t kWaveOverhead = 640;    // a tile's start and end, and the copies of its queries and outputs
constexpr int32_t kShortestPrefix = 1024;
constexpr int32_t kPieceStep = 128;  // whole pages, and whole KV tiles of either kernel

// Zero if it is too short to split.
int32_t PrefixOf(const PrefillSpan& span) {
  const int32_t prefix = (span.length - span.num_tokens) / kPageTokens * kPageTokens;
  return prefix >= kShortestPrefix ? prefix : 0;
}

// Tiles go longest first, and a wave takes as long as its first.
int64_t TimeWithoutSplit(const PrefillShape& shape, std::vector<PrefillSpan> spans, int32_t wave_tiles) {
  std::ranges::sort(spans, std::greater{}, PrefixOf);
  int64_t time = 0;
  int32_t tiles = 0;
  for (const PrefillSpan& span : spans) {
    const int32_t waves_before = CeilDiv(tiles, wave_tiles);
    tiles += CountTiles(shape, span.num_tokens);
    time += int64_t{CeilDiv(tiles, wave_tiles) - waves_before} * PrefixOf(span);
  }
  return time;
}

// The least piece length that gives no more than `most_tiles`, if there is one.
std::optional<int32_t> ShortestPiece(const PrefillShape& shape, std::span<const PrefillSpan> spans,
                                     int32_t most_tiles) {
  const auto is_too_short = [&](int32_t steps) {
    int64_t tiles = 0;
    for (const PrefillSpan& span : spans) {
      tiles += int64_t{CountTiles(PieceShape(shape), span.num_tokens * shape.group_size())} *
               CeilDiv(PrefixOf(span), steps * kPieceStep);
    }
    return tiles > most_tiles;
  };
  const int32_t longest = PrefixOf(std::ranges::max(spans, {}, PrefixOf));
  const auto lengths = std::views::iota(1, CeilDiv(longest, kPieceStep) + 1);
  const auto found = std::ranges::partition_point(lengths, is_too_short);
  return found == lengths.end() ? std::nullopt : std::optional(*found * kPieceStep);
}

std::optional<int32_t> QuickestPiece(const PrefillShape& shape, std::span<const PrefillSpan> spans,
                                     int32_t wave_tiles) {
  int64_t least_time = TimeWithoutSplit(shape, {spans.begin(), spans.end()}, wave_tiles) - kSplitOverhead;
  std::optional<int32_t> quickest;
  for (int32_t waves = 1; waves <= kMostPieceWaves; ++waves) {
    const std::optional<int32_t> length = ShortestPiece(shape, spans, waves * wave_tiles);
    if (!length || waves * (*length + kWaveOverhead) >= least_time) continue;
    least_time = waves * (*length + kWaveOverhead);
    quickest = length;
  }
  return quickest;
}

}  // namespace

SplitSpans SplitPrefixes(const PrefillShape& shape, std::span<const PrefillSpan> spans, int32_t wave_tiles) {
  SplitSpans split{.chunks = {spans.begin(), spans.end()}};
  const std::optional<int32_t> piece_length = QuickestPiece(shape, spans, wave_tiles);
  if (!piece_length) return split;
  int32_t next_row = 0;
  for (PrefillSpan& chunk : split.chunks) {
    const int32_t prefix = PrefixOf(chunk);
    if (prefix == 0) continue;
    const int32_t rows = chunk.num_tokens * shape.group_size();
    split.splits.push_back({chunk.first_token, chunk.num_tokens, next_row, CeilDiv(prefix, *piece_length)});
    for (int32_t begin = 0; begin < prefix; begin += *piece_length, next_row += rows) {
      split.pieces.push_back(
          {chunk.first_page + begin / kPageTokens, next_row, rows, std::min(*piece_length, prefix - begin)});
    }
    chunk.first_page += prefix / kPageTokens;
    chunk.length -= prefix;
  }
  return split;
}

}  // namespace sfi::cuda
