// The parts that join ranks, without a model.

#include "worker/ranks/rank_group.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <thread>

#include "worker/cpu/rank_selection.h"
#include "worker/ranks/thread_collective.h"

namespace sfi {
namespace {

void OnRanks(int32_t ranks, int32_t replicas, const std::function<void(const RankLinks&)>& task) {
  const std::vector<RankLinks> links = LinkThreads(ranks, replicas);
  std::vector<std::jthread> threads;
  threads.reserve(ranks);
  for (const RankLinks& own : links) threads.emplace_back([&task, &own] { task(own); });
}

TEST(ThreadCollectiveTest, SumsAndGathersOverAllAndOverReplicas) {
  OnRanks(4, 2, [](const RankLinks& links) {
    const auto rank = static_cast<float>(links.all->rank());
    for (const size_t count : {0, 1, 3, 1001}) {
      std::vector<float> values(count, rank + 1);
      std::vector<float> gathered(4 * count);
      links.all->AllGather(values, gathered);
      for (size_t i = 0; i < gathered.size(); ++i) EXPECT_EQ(gathered[i], i / count + 1);
      links.replicas->AllReduce(values);
      EXPECT_EQ(values, std::vector(count, rank < 2 ? 3.0F : 7.0F));
      links.all->AllReduce(values);
      EXPECT_EQ(values, std::vector(count, 20.0F));
    }
  });
}

constexpr int32_t kLength = 700;
constexpr int32_t kHeads = 16;
using Positions = std::vector<std::vector<int32_t>>;

// What each query head's KV head packs, from logits and keys that are the same for every count of ranks.
Positions Select(const Policy& policy, int32_t kv_heads, int32_t ranks) {
  Positions positions(kHeads);
  OnRanks(ranks, Max(ranks / kv_heads, 1), [&](const RankLinks& links) {
    std::vector<int32_t> pages(PagesFor(kLength) + policy.PackedPages());
    std::iota(pages.begin(), pages.end(), 0);
    const AttentionRow row{
        .length = kLength, .context_pages = pages, .packed_pages = std::span(pages).subspan(PagesFor(kLength))};
    const int32_t own_kv_heads = Max(kv_heads / ranks, 1);
    KvPool pool = KvPool::Create({1, static_cast<int32_t>(pages.size()), own_kv_heads, 64}).value();
    ThreadPool threads(1);
    Selector selector(pool, threads, policy, 0, row);
    const int32_t own_heads = kHeads / ranks;
    const int32_t first_head = links.all->rank() * own_heads;
    for (int32_t i = 0; i < own_heads; ++i) {
      const HeadView context{pool, row.context_pages, 0, i * own_kv_heads / own_heads};
      std::mt19937 random(first_head + i);
      std::vector<float> logits(kLength);
      for (int32_t position = 0; position < kLength; ++position) {
        logits[position] = std::uniform_real_distribution<float>(-6, 6)(random);
        context.TagOf(position).key_norm = static_cast<float>(1 + position % 7);
      }
      selector.AddEvidence(context.head, logits.data());
    }
    SelectWithRanks(selector, links);
    for (int32_t i = 0; i < own_heads; ++i) {
      const HeadView packed{pool, row.packed_pages, 0, i * own_kv_heads / own_heads};
      for (int32_t j = 0; j < policy.NumPacked(kLength); ++j)
        positions[first_head + i].push_back(packed.TagOf(j).packed.position);
    }
  });
  return positions;
}

TEST(RankSelectionTest, DoesNotDependOnTheNumberOfRanks) {
  for (Policy policy : {kFastPolicy, kPaperPolicy}) {
    policy.selected = 150;
    policy.recent = 32;
    for (const int32_t kv_heads : {1, 2, 4, 8}) {
      const Positions expected = Select(policy, kv_heads, 1);
      for (const int32_t ranks : {2, 4, 8}) {
        EXPECT_TRUE(Select(policy, kv_heads, ranks) == expected)
            << kv_heads << " KV heads, " << ranks << " ranks, exclusivity " << policy.exclusivity;
      }
    }
  }
}

// Every step gives one token.
class FixedExecutor final : public Executor {
 public:
  FixedExecutor(WorkerLimits limits, int32_t token) : limits_(std::move(limits)), token_(token) {}

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return 1; }
  void Submit(const StepPlan& /*plan*/) override {}
  void SupplyMasks(std::span<const uint32_t> /*masks*/) override {}
  StepResult Collect() override { return {.rows = {{.tokens = {{.token = token_}}}}}; }

 private:
  WorkerLimits limits_;
  int32_t token_;
};

absl::StatusOr<std::unique_ptr<Executor>> CreateFour(const RankFactory& create,
                                                     const LoadProgressCallback& on_progress = {}) {
  const ModelConfig config{.num_heads = 4, .num_kv_heads = 4, .vocab_size = 4};
  return CreateRanks(config, {}, LinkThreads(4, 1), on_progress, create);
}

TEST(RankGroupTest, TakesTheSmallestPoolAndAddsUpBytesAndProgress) {
  std::vector<std::pair<int64_t, int64_t>> progress;
  const auto group = CreateFour(
      [](const RankSetup& rank) {
        rank.on_progress(1, 10);
        rank.on_progress(10, 10);
        const int32_t pages = rank.links.all->rank() == 2 ? 5 : 9;
        return std::make_unique<FixedExecutor>(WorkerLimits{.device_name = "card", .num_pages = pages, .page_bytes = 7},
                                               3);
      },
      [&](int64_t loaded, int64_t total) { progress.emplace_back(loaded, total); });
  EXPECT_TRUE(group.value()->limits() == (WorkerLimits{.device_name = "4 x card", .num_pages = 5, .page_bytes = 28}));
  EXPECT_EQ(group.value()->Collect().rows.at(0).tokens.at(0).token, 3);
  ASSERT_FALSE(progress.empty());
  EXPECT_EQ(progress.back().first, 40);
  for (const auto& [loaded, total] : progress) EXPECT_EQ(total, 40);
}

TEST(RankGroupTest, ARankThatCannotStartIsNamed) {
  const auto group = CreateFour([](const RankSetup& rank) -> absl::StatusOr<std::unique_ptr<Executor>> {
    if (rank.links.all->rank() == 2) return absl::ResourceExhaustedError("no room");
    return std::make_unique<FixedExecutor>(WorkerLimits{}, 0);
  });
  EXPECT_EQ(group.status(), absl::ResourceExhaustedError("rank 2: no room"));
}

TEST(RankGroupDeathTest, RanksThatDisagreeEndTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto last_differs = [](const RankSetup& rank) {
    return std::make_unique<FixedExecutor>(WorkerLimits{}, rank.links.all->rank() / 3);
  };
  EXPECT_DEATH(CreateFour(last_differs).value()->Collect(), "RanksAgree");
}

}  // namespace
}  // namespace sfi
