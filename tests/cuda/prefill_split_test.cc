// Needs no GPU.
#include "kernels/cuda/prefill_split.h"

#include <gtest/gtest.h>

#include <random>

#include "kernels/cuda/prefill_tiles.h"

namespace sfi::cuda {
namespace {

constexpr int32_t kWaveTiles = 132;
constexpr PrefillShape kQwen{PrefillKernel::kHopper, 32, {.num_kv_heads = 8, .head_dim = 128}};

int32_t PieceTiles(const PrefillShape& shape, const SplitSpans& split) {
  int32_t tiles = 0;
  for (const PrefillSpan& piece : split.pieces) tiles += CountTiles(PieceShape(shape), piece.num_tokens);
  return tiles;
}

TEST(PrefillSplit, AShortTurnOnALongPrefixFillsTheGpu) {
  const int32_t tiles = PieceTiles(kQwen, SplitPrefixes(kQwen, {{{0, 0, 50, 131'072}}}, kWaveTiles));
  EXPECT_GT(tiles, 0.95 * RoundUp(tiles, kWaveTiles));
}

TEST(PrefillSplit, LongChunksAndShortPrefixesStayWhole) {
  for (const PrefillSpan span : {PrefillSpan{0, 0, 8192, 131'072}, {0, 0, 50, 1500}, {0, 0, 4000, 4000}}) {
    EXPECT_TRUE(SplitPrefixes(kQwen, {&span, 1}, kWaveTiles).pieces.empty()) << span.num_tokens;
  }
}

TEST(PrefillSplit, PiecesCoverEachPrefixOnceAndFitTheScratch) {
  std::mt19937 random(1);
  const auto between = [&random](int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  size_t splits = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const KvLayout layout{.num_kv_heads = between(1, 8), .head_dim = 64 * between(1, 2)};
    const PrefillShape shape{static_cast<PrefillKernel>(trial % 2), layout.num_kv_heads * between(1, 9), layout};
    std::vector<PrefillSpan> spans(between(1, 6));
    int32_t tokens = 0;
    for (PrefillSpan& span : spans) {
      const int32_t size = between(1, 1 << between(1, 11));
      span = {between(0, 1000), tokens, size, size + between(0, 1 << between(8, 18))};
      tokens += size;
    }
    const SplitSpans split = SplitPrefixes(shape, spans, kWaveTiles);
    ASSERT_LE(PieceTiles(shape, split), kMostPieceWaves * kWaveTiles);
    auto piece = split.pieces.begin();
    auto merge = split.splits.begin();
    for (size_t i = 0; i < spans.size(); ++i) {
      int32_t covered = 0;
      if (merge != split.splits.end() && merge->first_token == spans[i].first_token) {
        for (int32_t n = 0; n < merge->num_pieces; ++n, ++piece) {
          ASSERT_EQ(piece->first_token, merge->first_row + n * spans[i].num_tokens * shape.group_size());
          ASSERT_EQ((piece->first_page - spans[i].first_page) * kPageTokens, covered);
          covered += piece->length;
        }
        ++merge;
      }
      ASSERT_EQ((split.chunks[i].first_page - spans[i].first_page) * kPageTokens, covered);
      ASSERT_EQ(covered + split.chunks[i].length, spans[i].length);
      ASSERT_GE(split.chunks[i].length, spans[i].num_tokens);
    }
    ASSERT_TRUE(piece == split.pieces.end() && merge == split.splits.end());
    splits += split.splits.size();
  }
  EXPECT_GT(splits, 500);
}

}  // namespace
}  // namespace sfi::cuda
