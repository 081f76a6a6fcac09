// The CPU's kernels for sparse prefill.
#include <gtest/gtest.h>

#include <random>

#include "kernels/cpu/paged_attention.h"
#include "tests/executor/sparse_reference.h"

namespace sfi {
namespace {

TEST(SparseBlocksTest, LieBetweenTheFloorAndTheTailAndWhollyInTheChunk) {
  constexpr Policy kPolicy{.prefill_share = 0.25F, .prefill_floor = 1024, .prefill_tail = 200};
  const auto range = [&](int32_t begin, int32_t end) {
    const SparseBlocks blocks = SparseBlocksOf(kPolicy, 10'000, begin, end);
    return std::pair(blocks.begin, blocks.end);
  };
  EXPECT_EQ(range(0, 10'000), std::pair(1152, 9728));
  EXPECT_EQ(range(2000, 3000), std::pair(2048, 2944));
  EXPECT_EQ(range(2000, 2100), std::pair(2000, 2000));
  EXPECT_EQ(range(9000, 12'000), std::pair(9088, 9728)) << "output from before a preemption is dense";
  const SparseBlocks all = SparseBlocksOf(kPolicy, 10'000, 0, 10'000);
  EXPECT_EQ(all.PagesRead(0), 1024 / kPageTokens);
  EXPECT_EQ(all.PagesRead(all.count() - 1), 9600 / kPageTokens / 4);
  EXPECT_FALSE(HasSparseBlocks(kPolicy, 1479));
  EXPECT_TRUE(HasSparseBlocks(kPolicy, 1480));
  EXPECT_FALSE(HasSparseBlocks(kPolicy.WithDensePrefill(), 100'000));
}

// A chunk that begins and ends inside a block, over random keys in shuffled pages.
class SparseAttentionTest : public testing::TestWithParam<KvType> {
 protected:
  static constexpr int32_t kLength = 2200;
  static constexpr int32_t kBegin = 1750;
  static constexpr int32_t kGroup = 3;
  static constexpr KvLayout kLayout{1, PagesFor(kLength), 2, 64};
  static constexpr int64_t kDim = kLayout.head_dim;
  static constexpr int64_t kWidth = kDim * kGroup * kLayout.num_kv_heads;

  SparseAttentionTest() {
    std::mt19937 random(1);
    std::iota(pages_.begin(), pages_.end(), 0);
    std::ranges::shuffle(pages_, random);
    std::normal_distribution<float> normal;
    for (float& element : queries_) element = normal(random);
    for (float& element : cached_) element = normal(random);
  }

  static int64_t Offset(int32_t position, int32_t head, int32_t member) {
    return (position - kBegin) * kWidth + (head * kGroup + member) * kDim;
  }
  std::span<float> Query(int32_t position, int32_t head, int32_t member) {
    return std::span(queries_).subspan(Offset(position, head, member), kDim);
  }
  std::span<float> Key(int32_t position, int32_t head) {
    return std::span(cached_).subspan((head * kLength + position) * 2 * kDim, kDim);
  }
  std::span<float> Value(int32_t position, int32_t head) { return {Key(position, head).data() + kDim, kDim}; }

  SparseReference ReferenceOf(int32_t head) {
    return {kGroup, [=, this](int32_t position, int32_t member) { return Query(position, head, member); },
            [=, this](int32_t position) { return Key(position, head); },
            [=, this](int32_t position) { return Value(position, head); }};
  }

  // Leaves the keys and values rounded as the pool has them.
  SparseBlocks Attend(float share) {
    KvPool pool = KvPool::Create(kLayout, GetParam()).value();
    for (int32_t head = 0; head < kLayout.num_kv_heads; ++head) {
      for (int32_t position = 0; position < kLength; ++position) {
        const int64_t cell = HeadView{pool, pages_, 0, head}.CellOf(position);
        pool.Write(cell, position % kPageTokens, Key(position, head).data(), Value(position, head).data());
        pool.Read(cell, position % kPageTokens, Key(position, head).data(), Value(position, head).data());
      }
    }
    const Policy policy{.prefill_share = share, .prefill_floor = 0, .prefill_tail = kPromptQueries};
    const AttentionRow row{.num_tokens = kLength - kBegin,
                           .length = kLength,
                           .context_pages = pages_,
                           .sparse = SparseBlocksOf(policy, kLength, kBegin, kLength)};
    ThreadPool threads(2);
    PagedAttention attention(pool, kGroup, threads);
    attention.Plan({&row, 1});
    std::vector<float> log_sums(output_.size() / kDim);
    attention.Run(0, {queries_.data(), kWidth, kGroup}, output_.data(), log_sums.data());
    EXPECT_EQ(row.sparse.count(), 3);
    return row.sparse;
  }

  double Error(int32_t position, int32_t head, int32_t member, const std::vector<double>& expected) const {
    double error = 0;
    for (int32_t i = 0; i < kDim; ++i) error += std::abs(output_[Offset(position, head, member) + i] - expected[i]);
    return error / kDim;
  }

 private:
  std::vector<int32_t> pages_ = std::vector<int32_t>(kLayout.num_pages);
  std::vector<float> queries_ = std::vector<float>((kLength - kBegin) * kWidth);
  std::vector<float> cached_ = std::vector<float>(2 * kDim * kLength * kLayout.num_kv_heads);
  std::vector<float> output_ = std::vector<float>(queries_.size(), NAN);
};

TEST_P(SparseAttentionTest, EqualsTheReference) {
  const SparseBlocks blocks = Attend(0.4F);
  for (int32_t head = 0; head < kLayout.num_kv_heads; ++head) {
    const SparseReference reference = ReferenceOf(head);
    int32_t first = 0;
    std::vector<int32_t> pages;
    for (int32_t position = kBegin; position < kLength; ++position) {
      if (position % kQueryBlockTokens == 0) {
        first = position < blocks.end ? position : 0;
        pages.clear();
        if (first > 0) pages = SparseReference::Choose(reference.Scores(first), CeilDiv(2 * first, 5 * kPageTokens));
      }
      const int32_t member = position % kGroup;
      ASSERT_LT(Error(position, head, member, reference.Attend(position, member, pages, first)), 1e-5) << position;
    }
  }
}

// In one head, 16 queries copy a passage token by token. One of them is a probe.
TEST_P(SparseAttentionTest, FindsAPlantedPassageWithTwoPagesToSpare) {
  constexpr int32_t kPassage = 704;
  constexpr int32_t kCopy = 1925;
  for (int32_t i = 0; i < kPageTokens; ++i) {
    std::ranges::transform(Key(kPassage + i, 1), Query(kCopy + i, 1, 2).begin(), [](float key) { return 4 * key; });
  }
  ASSERT_EQ(Attend(0.155F).NumChosen(1), 2);
  for (int32_t i = 0; i < kPageTokens; ++i) {
    const std::span<float> value = Value(kPassage + i, 1);
    EXPECT_LT(Error(kCopy + i, 1, 2, {value.begin(), value.end()}), 0.01);
  }
}

INSTANTIATE_TEST_SUITE_P(, SparseAttentionTest, testing::Values(KvType::kBf16, KvType::kFp8),
                         [](const auto& test) { return test.param == KvType::kFp8 ? "Fp8" : "Bf16"; });

}  // namespace
}  // namespace sfi
