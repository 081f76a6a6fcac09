// The GPU's choice of pages and its attention over them, against a plain reference.
#include <algorithm>
#include <memory>
#include <string>
#include <tuple>

#include "tests/cuda/gpu_test.h"
#include "tests/cuda/scene.h"
#include "tests/executor/sparse_reference.h"

namespace sfi::cuda {
namespace {

using SparseHeads = std::tuple<int32_t, int32_t, int32_t>;  // query heads, KV heads, and their size

class SparsePrefillTest : public GpuTest, public testing::WithParamInterface<SparseHeads> {
 protected:
  static constexpr int32_t kFirstToken = 5;
  static constexpr int32_t kSlot = 1;

  void Build(int32_t begin, int32_t num_blocks, float share) {
    const auto [heads, kv_heads, head_dim] = GetParam();
    const int32_t end = begin + num_blocks * kQueryBlockTokens;
    const int32_t tokens = kFirstToken + end - begin;
    scene_ = std::make_unique<Scene>(AttentionConfig(1, heads, kv_heads, head_dim), std::vector<SceneRow>{{40}, {end}},
                                     tokens);
    const Policy policy{.prefill_share = share, .prefill_floor = 0, .prefill_tail = 0};
    span_ = {SparseBlocksOf(policy, end, begin, end), kSlot * state().slots.max_context_pages, kFirstToken};
    ASSERT_EQ(span_.blocks.count(), num_blocks);
    const auto draw = [this](int64_t count, float deviation) {
      std::vector<float> values(count);
      std::ranges::transform(RandomBf16(count, deviation), values.begin(), Widen);
      return values;
    };
    pool_ = draw(layout().NumCells() * layout().CellElements(), 1);
    qkv_ = draw(int64_t{tokens} * config().qkv_width(), 2);
  }

  int64_t TokenAt(int32_t position) const { return kFirstToken + position - span_.blocks.begin; }
  std::span<float> Query(int32_t position, int32_t head) {
    return std::span(qkv_).subspan(TokenAt(position) * config().qkv_width() + int64_t{head} * layout().head_dim,
                                   layout().head_dim);
  }
  // The values are `rows_on` kPageTokens.
  std::span<float> Cached(int32_t position, int32_t kv_head, int32_t rows_on = 0) {
    const int64_t cell = scene_->ContextCell(0, kSlot, position, kv_head);
    return std::span(pool_).subspan(layout().KeyOffset(cell, position % kPageTokens + rows_on), layout().head_dim);
  }
  SparseReference ReferenceOf(int32_t kv_head) {
    const int32_t group = config().group_size();
    return {group, [=, this](int32_t position, int32_t member) { return Query(position, kv_head * group + member); },
            [=, this](int32_t position) { return Cached(position, kv_head); },
            [=, this](int32_t position) { return Cached(position, kv_head, kPageTokens); }};
  }

  PrefillOperands Operands(const int32_t* page_table) const {
    return {state().prefill_schedules,
            page_table,
            state().pool.Key<Bf16>(0, 0),
            state().activations.qkv[0],
            config().qkv_width(),
            state().activations.attended,
            state().prefill};
  }

  void Choose() {
    const auto upload = [](Bf16* target, const std::vector<float>& values) {
      std::vector<Bf16> narrow(values.size());
      std::ranges::transform(values, narrow.begin(), [](float value) { return std::bit_cast<uint32_t>(value) >> 16U; });
      Upload(target, narrow);
    };
    upload(state().pool.Key<Bf16>(0, 0), pool_);
    upload(state().activations.qkv[0], qkv_);
    ChoosePages(PrefillShapeOf(config(), layout().num_pages), span_, Operands(state().slots.context_pages),
                state().page_choice, nullptr);
    lists_ = Download(state().page_choice.lists, size_t{1} * span_.HeadPages() * layout().num_kv_heads);
    const std::vector<int32_t> context = Download(state().slots.ContextPages(kSlot), span_.blocks.end / kPageTokens);
    for (int32_t& page : lists_) page = static_cast<int32_t>(std::ranges::find(context, page) - context.begin());
  }

  // As indices into the context, without the block's own.
  std::span<const int32_t> Chosen(int32_t block, int32_t kv_head) const {
    return std::span(lists_).subspan(kv_head * span_.HeadPages() + block * span_.ListPages(),
                                     span_.blocks.PagesRead(block));
  }

  // Logits in fp16 may swap pages whose scores are nearly equal.
  void ExpectBestPages(int32_t block, int32_t kv_head) {
    const std::span<const int32_t> actual = Chosen(block, kv_head);
    const std::vector<double> scores = ReferenceOf(kv_head).Scores(span_.blocks.PagesBefore(block) * kPageTokens);
    const std::vector<int32_t> expected = SparseReference::Choose(scores, span_.blocks.PagesRead(block));
    ASSERT_EQ(std::ranges::adjacent_find(actual, std::greater_equal()), actual.end());
    ASSERT_EQ(actual.back(), expected.back());
    double threshold = INFINITY;
    for (const int32_t page : std::span(expected).subspan(kSinkPages, span_.blocks.NumChosen(block))) {
      threshold = std::min(threshold, scores[page]);
    }
    std::vector<int32_t> swapped;
    std::ranges::set_symmetric_difference(actual, expected, std::back_inserter(swapped));
    for (const int32_t page : swapped) ASSERT_NEAR(scores[page] / threshold, 1, 0.01) << block << " " << page;
  }

  void ExpectAttendsToItsLists(PrefillKernel kernel, bool splits) {
    const PrefillShape shape{kernel, config().num_heads, layout(), span_.HeadPages()};
    const PrefillSchedule schedule = SchedulePrefill(shape, span_.BlockSpans());
    EXPECT_EQ(schedule.num_splits > 0, splits);
    const size_t size = TokenAt(span_.blocks.end) * config().query_width();
    Upload(state().activations.attended, std::vector<Bf16>(size, kBf16Nan));
    Upload(state().prefill_schedules, schedule.words);
    PrefillAttention(shape, schedule, Operands(state().page_choice.lists), nullptr);
    const std::vector<Bf16> output = Download(state().activations.attended, size);
    EXPECT_EQ(std::ranges::count(output, kBf16Nan), kFirstToken * config().query_width());
    const int32_t group = config().group_size();
    for (int32_t position = span_.blocks.begin; position < span_.blocks.end; ++position) {
      const int32_t head = position % config().num_heads;
      const std::vector<double> expected =
          ReferenceOf(head / group)
              .Attend(position, head % group, Chosen((position - span_.blocks.begin) / kQueryBlockTokens, head / group),
                      position - position % kQueryBlockTokens);
      const auto actual =
          std::span(output).subspan((TokenAt(position) * config().num_heads + head) * layout().head_dim);
      ASSERT_LT(RelativeError(actual, expected), kBf16Tolerance) << position;
    }
  }

  void ChooseAndCheck(bool splits) {
    Choose();
    for (int32_t block = 0; block < span_.blocks.count(); ++block) {
      for (int32_t head = 0; head < layout().num_kv_heads; ++head)
        ASSERT_NO_FATAL_FAILURE(ExpectBestPages(block, head));
    }
    ExpectAttendsToItsLists(PrefillKernel::kPortable, splits);
    if (BestPrefillKernel(std::get<2>(GetParam())) == PrefillKernel::kHopper)
      ExpectAttendsToItsLists(PrefillKernel::kHopper, splits);
  }

  const DeviceState& state() const { return scene_->state(); }
  const ModelConfig& config() const { return scene_->config(); }
  const KvLayout& layout() const { return state().pool.layout; }

 private:
  std::unique_ptr<Scene> scene_;
  SparseSpan span_{};
  std::vector<float> pool_;
  std::vector<float> qkv_;
  std::vector<int32_t> lists_;
};

// The first blocks have no pages to spare for a choice.
TEST_P(SparsePrefillTest, MoreBlocksThanARound) {
  Build(384, 19, 0.35F);
  ChooseAndCheck(/*splits=*/false);
}

TEST_P(SparsePrefillTest, OneBlockAfterMorePagesThanThreads) {
  Build(17'024, 1, 0.4F);
  ChooseAndCheck(/*splits=*/true);
}

TEST_P(SparsePrefillTest, FindsAPlantedPassageWithTwoPagesToSpare) {
  constexpr int32_t kPassage = 704;
  Build(1920, 1, 0.155F);
  const int32_t kv_head = layout().num_kv_heads - 1;
  for (int32_t i = 0; i < kPageTokens; ++i) {
    std::ranges::transform(Cached(kPassage + i, kv_head), Query(1925 + i, config().num_heads - 1).begin(),
                           [](float key) { return 4 * key; });
  }
  Choose();
  EXPECT_EQ(std::ranges::count(Chosen(0, kv_head), kPassage / kPageTokens), 1);
}

TEST_P(SparsePrefillTest, QueriesThatAreZeroOrNanStillGiveWholeLists) {
  for (const float value : {0.0F, NAN}) {
    Build(2048, 1, 0.5F);
    for (int32_t i = 0; i < kQueryBlockTokens * config().num_heads; ++i) {
      std::ranges::fill(Query(2048 + i % kQueryBlockTokens, i / kQueryBlockTokens), value);
    }
    Choose();
    EXPECT_TRUE(std::ranges::equal(Chosen(0, 0), SparseReference::Choose(std::vector<double>(128), 64)));
  }
}

INSTANTIATE_TEST_SUITE_P(Groups, SparsePrefillTest,
                         testing::Values(SparseHeads{9, 3, 64}, SparseHeads{8, 2, 128}, SparseHeads{11, 1, 128},
                                         SparseHeads{6, 2, 256}));

}  // namespace
}  // namespace sfi::cuda
