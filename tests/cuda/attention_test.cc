#include <cuda_fp16.h>

#include <algorithm>
#include <numbers>
#include <numeric>
#include <optional>
#include <set>

#include "kernels/cuda/begin_step.h"
#include "kernels/cuda/token_ops.h"
#include "tests/cuda/gpu_test.h"
#include "tests/cuda/scene.h"

namespace sfi::cuda {
namespace {

struct Heads {
  int32_t query, kv, dimension;
};

// A token in the pool, and what is added to its logit.
struct Cached {
  int64_t cell;
  int32_t token;
  double bias = 0;
};

constexpr int32_t kLayer = 1;  // of two, so that a missing offset shows

class AttentionTest : public GpuTest, public testing::WithParamInterface<Heads> {
 protected:
  // Everything in the pool past the rows' lengths is NaN.
  void Build(const std::vector<SceneRow>& rows, int32_t batch_tokens) {
    const auto [heads, kv_heads, dimension] = GetParam();
    scene_ = std::make_unique<Scene>(AttentionConfig(2, heads, kv_heads, dimension), rows, batch_tokens);
    batch_tokens_ = batch_tokens;
    const KvLayout& layout = state().pool.layout;
    const std::vector<Bf16> random = DownloadPool();
    pool_.assign(random.size(), kBf16Nan);
    for (int32_t row = 0; row < std::ssize(rows); ++row) {
      for (int32_t i = 0; i < rows[row].length * kv_heads; ++i) {
        const int64_t cell = scene_->ContextCell(kLayer, row, i / kv_heads, i % kv_heads);
        const int32_t token = i / kv_heads % kPageTokens;
        for (const int64_t offset : {layout.KeyOffset(cell, token), layout.ValueOffset(cell, token)}) {
          std::copy_n(&random[offset], dimension, &pool_[offset]);
        }
      }
    }
    Upload(state().pool.Key<Bf16>(0, 0), pool_);
  }

  // Queries are large beside the keys, so that a few tokens carry each result and a wrong one shows.
  void DrawProjections() {
    const ModelConfig& config = scene_->config();
    qkv_.clear();
    for (int32_t token = 0; token < batch_tokens_; ++token) {
      std::ranges::copy(RandomBf16(config.query_width(), 150), std::back_inserter(qkv_));
      std::ranges::copy(RandomBf16(size_t{2} * config.kv_width(), 0.02F), std::back_inserter(qkv_));
    }
    Upload(state().activations.qkv[0], qkv_);
    Upload(state().activations.attended, std::vector<Bf16>(size_t{1} * batch_tokens_ * config.query_width(), kBf16Nan));
  }

  std::vector<Bf16> DownloadPool() const {
    return Download(state().pool.Key<Bf16>(0, 0), state().pool.DataBytes() / sizeof(Bf16));
  }

  Cached InContext(int32_t head, int32_t row, int32_t position) const {
    return {scene_->ContextCell(kLayer, row, position, head / scene_->config().group_size()), position % kPageTokens};
  }

  // The reference takes it from the GPU. tests/parity checks how it is made.
  std::optional<Cached> CopySummary(int32_t index, const StepRow& row, int32_t kv_head,
                                    std::span<const TokenTag> tags) {
    if (row.summaries == 0) return std::nullopt;
    const KvLayout& layout = state().pool.layout;
    const int64_t cell = scene_->PackedCell(kLayer, index, row.packed_tokens, kv_head);
    const int32_t token = row.packed_tokens % kPageTokens;
    std::ranges::copy(Download(state().pool.Key<Bf16>(cell, 0), layout.CellElements()),
                      &pool_[layout.KeyOffset(cell, 0)]);
    return Cached{cell, token, tags[KvLayout::TagOffset(cell, token)].logit_bias};
  }

  double Logit(int32_t token, int32_t head, const Cached& cached) const {
    const ModelConfig& config = scene_->config();
    const Bf16* query = &qkv_[size_t{1} * token * config.qkv_width() + size_t{1} * head * config.head_dim];
    const Bf16* key = &pool_[state().pool.layout.KeyOffset(cached.cell, cached.token)];
    double logit = 0;
    for (int32_t i = 0; i < config.head_dim; ++i) logit += double{Widen(query[i])} * Widen(key[i]);
    return logit / std::sqrt(config.head_dim) + cached.bias;
  }

  void ExpectLogitsRecorded(const StepRow& row) const {
    const int32_t heads = scene_->config().num_heads;
    for (int32_t head = 0; head < heads; ++head) {
      const std::vector<RecordedLogit> recorded =
          Download(state().recorded[0].logits + LogitOffset(row.scratch_token, row.length, heads, head),
                   RoundUp(row.length, kPageTokens));
      for (int32_t position = 0; position < row.length; ++position) {
        const double expected = Logit(row.last_token, head, InContext(head, row.slot, position));
        const float value = __half2float(__ushort_as_half(recorded[RecordedPlace(position)]));
        ASSERT_NEAR(value * std::numbers::ln2, expected, 1e-3 + 0x1p-11 * std::abs(expected))
            << "head " << head << ", position " << position;
      }
    }
  }

  // Compares one head of one token of the batch with attention over these positions of a row's context.
  void ExpectAttends(int32_t token, int32_t head, int32_t row, const std::vector<int32_t>& positions,
                     const std::optional<Cached>& summary = std::nullopt) const {
    const ModelConfig& config = scene_->config();
    const KvLayout& layout = state().pool.layout;
    std::vector<double> expected(config.head_dim);
    double total = 0;
    const auto attend = [&](const Cached& cached) {
      const Bf16* value = &pool_[layout.ValueOffset(cached.cell, cached.token)];
      const double weight = std::exp(Logit(token, head, cached));
      total += weight;
      for (int32_t i = 0; i < config.head_dim; ++i) expected[i] += weight * Widen(value[i]);
    };
    for (const int32_t position : positions) attend(InContext(head, row, position));
    if (summary) attend(*summary);
    for (double& value : expected) value /= total;
    const std::span actual =
        std::span(output_).subspan((size_t{1} * token * config.num_heads + head) * config.head_dim);
    ASSERT_LT(RelativeError<Bf16>(actual, expected), kBf16Tolerance) << "token " << token << ", head " << head;
  }

  // The union of a row's packed positions, echo pages and window. In a slow row that is the whole context.
  std::vector<int32_t> VisiblePositions(int32_t index, const StepRow& row, int32_t kv_head,
                                        const std::vector<TokenTag>& tags) const {
    std::set<int32_t> positions;
    for (int32_t place = 0; place < row.packed_tokens; ++place) {
      positions.insert(tags[KvLayout::TagOffset(scene_->PackedCell(kLayer, index, place, kv_head), place % kPageTokens)]
                           .packed.position);
    }
    EXPECT_EQ(positions.size(), row.packed_tokens);
    for (const int32_t page : Download(state().step.EchoPages(index), row.echo_found)) {
      for (int32_t token = 0; token < kPageTokens; ++token) positions.insert(page * kPageTokens + token);
    }
    for (int32_t position = row.window_start; position < row.length; ++position) positions.insert(position);
    return {positions.begin(), positions.end()};
  }

  // The reference keeps a cache of its own, so the next step also checks what this one appended.
  void AppendToReference(int32_t token, int32_t row, int32_t position) {
    const ModelConfig& config = scene_->config();
    const KvLayout& layout = state().pool.layout;
    for (int32_t kv_head = 0; kv_head < config.num_kv_heads; ++kv_head) {
      const int64_t cell = scene_->ContextCell(kLayer, row, position, kv_head);
      const Bf16* key = &qkv_[token * config.qkv_width() + config.query_width() + kv_head * config.head_dim];
      std::copy_n(key, config.head_dim, &pool_[layout.KeyOffset(cell, position % kPageTokens)]);
      std::copy_n(key + config.kv_width(), config.head_dim, &pool_[layout.ValueOffset(cell, position % kPageTokens)]);
    }
  }

  // One decode step with its selection. Returns the first token of each row as the GPU planned it.
  std::vector<StepRow> StepAndCheck(const std::vector<DecodeRole>& roles = {}) {
    const ModelConfig& config = scene_->config();
    const KvLayout& layout = state().pool.layout;
    DrawProjections();
    scene_->BeginDecodeStep(roles);
    const StepHeader header = Download(state().step.header, 1)[0];
    const DecodeLayer layer = scene_->DecodeLayerOf(kLayer);
    if (header.num_decode_tokens > header.num_decode_rows) {
      PreparePrefillHeads({state().activations.qkv[0], layer.transform, layer.num_heads, kLayer, 0, /*padded=*/true},
                          layer.pool, layer.slots, layer.step, batch_tokens_, nullptr);
      WideAttention(layer, batch_tokens_, state().wide_partials, nullptr);
    } else {
      DecodeAttention(layer, true, nullptr);
    }
    SelectAndPack(scene_->SelectorLayerOf(kLayer), {}, nullptr);
    output_ = Download(state().activations.attended, size_t{1} * batch_tokens_ * config.query_width());
    const std::vector<TokenTag> tags = Download(state().pool.tags, layout.NumCells() * kPageTokens);
    std::vector<StepRow> rows = Download(state().step.rows, header.num_decode_tokens);
    std::erase_if(rows, [](const StepRow& row) { return row.place.offset > 0; });
    for (const StepRow& row : rows) {
      for (int32_t i = 0; i < row.place.row_tokens; ++i)
        AppendToReference(row.last_token + i, row.slot, row.length - 1 + i);
      if (IsRefresh(row.kind)) ExpectLogitsRecorded(row);
      for (int32_t kv_head = 0; kv_head < config.num_kv_heads; ++kv_head) {
        std::vector<int32_t> positions = VisiblePositions(row.slot, row, kv_head, tags);
        const std::optional<Cached> summary = CopySummary(row.slot, row, kv_head, tags);
        for (int32_t i = 0; i < row.place.row_tokens; positions.push_back(row.length + i++)) {
          for (int32_t member = 0; member < config.group_size(); ++member) {
            ExpectAttends(row.last_token + i, kv_head * config.group_size() + member, row.slot, positions, summary);
          }
        }
      }
    }
    return rows;
  }

  // With as many of `drafts` as a row can have.
  DecodeRole Role(DecodeMode mode, int32_t drafts, std::optional<Selection> selection = std::nullopt) const {
    const int32_t most = MostRowTokens(scene_->config().group_size(), scene_->config().head_dim) - 1;
    return {.mode = mode, .drafts = std::vector<int32_t>(std::min(drafts, most)), .selection = selection};
  }

  // Each chunk is its size and its context's length.
  void CheckPrefill(PrefillKernel kernel, const std::vector<std::pair<int32_t, int32_t>>& chunks, int32_t splits) {
    constexpr int32_t kDecodeTokens = 3;
    std::vector<SceneRow> rows;
    int32_t tokens = kDecodeTokens;
    for (const auto& [size, length] : chunks) {
      rows.push_back({length});
      tokens += size;
    }
    Build(rows, tokens);
    DrawProjections();
    std::vector<PrefillSpan> spans;
    for (const auto& [size, length] : chunks) {
      const int32_t first_token = spans.empty() ? kDecodeTokens : spans.back().first_token + spans.back().num_tokens;
      spans.push_back(
          {static_cast<int32_t>(spans.size()) * state().slots.max_context_pages, first_token, size, length});
    }
    const ModelConfig& config = scene_->config();
    const PrefillShape shape{kernel, config.num_heads, state().pool.layout};
    const PrefillSchedule schedule = SchedulePrefill(shape, spans);
    ASSERT_EQ(schedule.num_splits, splits);
    ASSERT_LE(std::ssize(schedule.words), MaxPrefillScheduleWords(shape, schedule.chunks.num_spans, tokens));
    Upload(state().prefill_schedules, schedule.words);
    PrefillAttention(shape, schedule,
                     {state().prefill_schedules, state().slots.context_pages,
                      state().pool.Key<Bf16>(shape.layout.Cell(kLayer, 0, 0), 0), state().activations.qkv[0],
                      config.qkv_width(), state().activations.attended, state().prefill},
                     nullptr);
    output_ = Download(state().activations.attended, size_t{1} * tokens * config.query_width());
    EXPECT_EQ(output_[kDecodeTokens * config.query_width() - 1], kBf16Nan) << "wrote over a decode row";
    for (int32_t row = 0; row < std::ssize(spans); ++row) {
      for (int32_t i = 0; i < spans[row].num_tokens; ++i) {
        std::vector<int32_t> positions(spans[row].length - spans[row].num_tokens + i + 1);
        std::iota(positions.begin(), positions.end(), 0);
        for (int32_t head = 0; head < config.num_heads; ++head)
          ExpectAttends(spans[row].first_token + i, head, row, positions);
        if (HasFatalFailure()) return;
      }
    }
  }

  void CheckPrefills(PrefillKernel kernel) {
    CheckPrefill(kernel, {{1, 1}, {54, 54}, {97, 700}, {1, 333}, {260, 261}}, /*splits=*/0);
    CheckPrefill(kernel, {{1, 1025}, {9, 40}, {17, 9001}, {20, 1030}, {70, 1500}}, /*splits=*/3);
  }

  const DeviceState& state() const { return scene_->state(); }

 private:
  std::unique_ptr<Scene> scene_;
  int32_t batch_tokens_ = 0;
  std::vector<Bf16> pool_;
  std::vector<Bf16> qkv_;
  std::vector<Bf16> output_;
};

TEST_P(AttentionTest, DecodeWithFewerPagesThanBlocks) {
  Build({{0}, {15}, {16}, {54}, {97}}, 5);
  StepAndCheck();
  StepAndCheck();
}

TEST_P(AttentionTest, DecodeWithMoreSegmentsThanBlocks) {
  std::vector<SceneRow> rows(300);
  for (int32_t i = 0; i < 300; ++i) rows[i].length = i * 37 % 131;
  Build(rows, 300);
  StepAndCheck();
}

TEST_P(AttentionTest, OneSlowRowAmongFastOnes) {
  Build({{3001, kFastPolicy}, {70'003}, {2400, kPaperPolicy}, {33}, {9000, kFastPolicy}}, 5);
  EXPECT_EQ(StepAndCheck()[4].kind, StepKind::kRefreshFirst);
  const std::vector<StepRow> rows = StepAndCheck();
  EXPECT_EQ(rows[2].kind, StepKind::kFast);
  EXPECT_EQ(rows[4].echo_found, kFastPolicy.echo_pages);
}

TEST_P(AttentionTest, ALongStepThatSelects) {
  const int32_t segments = GetParam().kv * TilesPerGroup(GetParam().query / GetParam().kv);
  const int32_t long_step = kLongStepItems * Gpu().multiprocessors / segments * kPageTokens;
  Build({{2501, kFastPolicy}, {long_step + 7, kFastPolicy}, {40}}, 3);
  StepAndCheck();
  EXPECT_TRUE(Download(state().step.header, 1)[0].is_long);
}

TEST_P(AttentionTest, FastRowsOfEqualLists) {
  Build({{2500, kFastPolicy}, {4100, kFastPolicy}, {5555, kFastPolicy}}, 3);
  StepAndCheck();
  EXPECT_EQ(StepAndCheck()[0].kind, StepKind::kFast);
}

TEST_P(AttentionTest, VerifiesOfEveryWidth) {
  constexpr int32_t kDrafts[] = {7, 9, 1, 0, 4, 3, 12, 15, 18, 23, 27, 31};
  std::vector<SceneRow> rows = {{0}, {6'015, kExactPolicy}};
  while (rows.size() < std::size(kDrafts)) rows.push_back({static_cast<int32_t>(rows.size() * rows.size() * 13)});
  Build(rows, 170);
  std::vector<DecodeRole> roles;
  for (const int32_t drafts : kDrafts) roles.push_back(Role(DecodeMode::kVerify, drafts));
  roles[1].selection = {kExactPolicy.selected};
  EXPECT_EQ(StepAndCheck(roles)[1].kind, StepKind::kRefreshFirst);
}

TEST_P(AttentionTest, RidersBesideRowsOfEveryOtherKind) {
  Build({{2500, kExactPolicy}, {4100, kFastPolicy}, {5555, kExactPolicy}, {3000}, {700, kExactPolicy}}, 32);
  const DecodeRole selects = Role(DecodeMode::kVerify, 0, Selection{kExactPolicy.selected});
  StepAndCheck({selects, {}, selects, {}, Role(DecodeMode::kVerify, 0)});
  const std::vector<StepRow> rows =
      StepAndCheck({Role(DecodeMode::kDraft, 7), {}, Role(DecodeMode::kDraft, 2), {}, Role(DecodeMode::kVerify, 11)});
  EXPECT_EQ(rows[1].kind, StepKind::kFast);
  EXPECT_EQ(rows[2].echo_found, kExactPolicy.echo_pages);
}

TEST_P(AttentionTest, AWideStepWithMoreRowsThanBlocks) {
  std::vector<SceneRow> rows(300);
  for (int32_t i = 0; i < 300; ++i) rows[i].length = i * 37 % 131;
  Build(rows, 320);
  std::vector<DecodeRole> roles(300);
  roles[7] = roles[290] = Role(DecodeMode::kVerify, 5);
  StepAndCheck(roles);
}

TEST_P(AttentionTest, PortablePrefill) { CheckPrefills(PrefillKernel::kPortable); }

TEST_P(AttentionTest, HopperPrefill) {
  if (BestPrefillKernel(GetParam().dimension) != PrefillKernel::kHopper) {
    GTEST_SKIP() << "needs a Hopper GPU, a build for 90a, and heads of at most 256";
  }
  CheckPrefills(PrefillKernel::kHopper);
}

INSTANTIATE_TEST_SUITE_P(Groups, AttentionTest,
                         testing::Values(Heads{9, 3, 64}, Heads{8, 2, 128}, Heads{11, 1, 128}, Heads{8, 1, 256},
                                         Heads{6, 2, 256}, Heads{16, 2, 512}, Heads{11, 1, 512}),
                         [](const testing::TestParamInfo<Heads>& test) {
                           return std::to_string(test.param.query) + "Over" + std::to_string(test.param.kv) + "Of" +
                                  std::to_string(test.param.dimension);
                         });

// Needs no GPU.
TEST(BatchedLayersTest, FewJobsBatchAsManyLayersAsTheScratchAndTheGridHold) {
  const StepHeader one_job{.num_jobs = 1, .scratch_tokens = 1000};
  EXPECT_EQ(BatchedLayers(one_job, 8, 3999), 3);
  EXPECT_EQ(BatchedLayers(one_job, 8, 1'000'000), kMaxBatchedHeads / 8);
  EXPECT_EQ(BatchedLayers(one_job, 8, 0), 1);
  EXPECT_EQ(BatchedLayers({.num_jobs = 4, .scratch_tokens = 4000}, 8, 1'000'000), 1);
  EXPECT_EQ(BatchedLayers({}, 8, 1'000'000), 1);
}

// Needs no GPU.
TEST(SplitWorkTest, TheBlocksAlwaysCoverEveryItem) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 20'000; ++trial) {
    const auto blocks = static_cast<int32_t>(1 + random() % 200);
    const auto segments = static_cast<int32_t>(1 + random() % 400);
    const auto longest = static_cast<int32_t>(1 + random() % (trial % 2 == 0 ? 20 : 9000));
    const int32_t items = longest + (segments - 1) * std::max(longest - static_cast<int32_t>(random() % 40), 1);
    const WorkSplit split = SplitWork(segments, longest, items, blocks);
    ASSERT_TRUE(split.segment_items == 0 || split.segment_items >= longest);
    ASSERT_GE(int64_t{split.items_per_block} * blocks, std::max(items, segments * split.segment_items));
  }
}

}  // namespace
}  // namespace sfi::cuda
