#include "kernels/cuda/prefill_tiles.h"

#include <algorithm>
#include <array>
#include <functional>
#include <queue>
#include <utility>

namespace sfi::cuda {
namespace {

int32_t EndToken(std::span<const PrefillSpan> spans) { return spans.back().first_token + spans.back().num_tokens; }

using HopperTile = std::array<int32_t, kHopperColumns>;

// Deals tiles, longest first, to the block with the least work so far. Heads go one after another, so that the blocks
// read the same K and V at about the same time and find them in L2.
std::vector<std::vector<HopperTile>> DealHopperTiles(const PrefillShape& shape, std::span<const PrefillSpan> spans,
                                                     bool causal) {
  constexpr int32_t kTileOverhead = 256;  // in KV tokens
  const int32_t tile_tokens = HopperTileTokens(shape.layout.head_dim);
  const int32_t group = shape.group_size();
  std::vector<std::pair<int32_t, HopperTile>> by_cost;
  for (size_t index = 0; index < spans.size(); ++index) {
    const PrefillSpan& span = spans[index];
    for (int32_t tile = 0; tile * tile_tokens < span.num_tokens; ++tile) {
      const int32_t visible = std::min(span.length - span.num_tokens + (tile + 1) * tile_tokens, span.length);
      by_cost.emplace_back((causal ? visible : span.length) + kTileOverhead,
                           HopperTile{tile, 0, span.first_token, span.first_page, span.num_tokens, span.length,
                                      static_cast<int32_t>(index)});
    }
  }
  std::ranges::sort(by_cost, std::greater{});

  std::vector<std::vector<HopperTile>> blocks(Gpu().multiprocessors);
  using Load = std::pair<int64_t, size_t>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (size_t block = 0; block < blocks.size(); ++block) loads.emplace(0, block);
  for (int32_t first_head = 0; first_head < shape.num_heads; first_head += group) {
    for (auto [cost, tile] : by_cost) {
      tile[kFirstPage] += first_head / group * shape.head_pages;
      for (tile[kHead] = first_head; tile[kHead] < first_head + group; ++tile[kHead]) {
        const auto [load, block] = loads.top();
        loads.pop();
        blocks[block].push_back(tile);
        loads.emplace(load + cost, block);
      }
    }
  }
  return blocks;
}

// This and ListPortableTiles return the number of tiles.
int32_t ListHopperTiles(const PrefillShape& shape, std::span<const PrefillSpan> spans, bool causal,
                        std::vector<int32_t>& words) {
  const std::vector<std::vector<HopperTile>> blocks = DealHopperTiles(shape, spans, causal);
  for (int column = 0; column < kHopperColumns; ++column) {
    for (const auto& tiles : blocks) {
      for (const HopperTile& tile : tiles) words.push_back(tile[column]);
    }
  }
  int32_t num_tiles = 0;
  for (const auto& tiles : blocks) {
    words.push_back(num_tiles);
    num_tiles += static_cast<int32_t>(tiles.size());
  }
  words.push_back(num_tiles);
  return num_tiles;
}

int32_t ListPortableTiles(const PrefillShape& shape, std::span<const PrefillSpan> spans, std::vector<int32_t>& words) {
  for (const PrefillSpan& span : spans) words.push_back(span.first_token);
  words.push_back(EndToken(spans));
  int32_t table_end = 0;  // the kernel looks up no page past the last word of this column
  for (const PrefillSpan& span : spans) {
    words.push_back(span.first_page);
    table_end = std::max(table_end, words.back() + PagesFor(span.length));
  }
  words.push_back(table_end);
  for (const PrefillSpan& span : spans) words.push_back(span.length);
  words.push_back(0);

  std::vector<int32_t> tile_indices;
  const int32_t group = shape.group_size();
  for (size_t index = 0; index < spans.size(); ++index) {
    for (int32_t tile = CeilDiv(spans[index].num_tokens * group, PortableTileRows(shape.layout.head_dim));
         tile-- > 0;) {
      words.push_back(static_cast<int32_t>(index));
      tile_indices.push_back(tile);
    }
  }
  words.insert(words.end(), tile_indices.begin(), tile_indices.end());
  words.resize(words.size() + tile_indices.size(), 0);
  return static_cast<int32_t>(tile_indices.size());
}

}  // namespace

int32_t TileRows(const PrefillShape& shape) {
  return shape.kernel == PrefillKernel::kHopper ? HopperTileTokens(shape.layout.head_dim)
                                                : PortableTileRows(shape.layout.head_dim);
}

int32_t CountTiles(const PrefillShape& shape, int32_t tokens) {
  if (shape.kernel == PrefillKernel::kHopper) return CeilDiv(tokens, TileRows(shape)) * shape.num_heads;
  return CeilDiv(tokens * shape.group_size(), TileRows(shape)) * shape.layout.num_kv_heads;
}

PrefillPass ListTiles(const PrefillShape& shape, std::span<const PrefillSpan> spans, bool causal,
                      std::vector<int32_t>& words) {
  const auto first_word = static_cast<int32_t>(words.size());
  const int32_t tiles = shape.kernel == PrefillKernel::kHopper ? ListHopperTiles(shape, spans, causal, words)
                                                               : ListPortableTiles(shape, spans, words);
  return {first_word, static_cast<int32_t>(spans.size()), tiles, EndToken(spans)};
}

}  // namespace sfi::cuda
