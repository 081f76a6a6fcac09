// Whom the KV of a sparse prefill is shared with, and how its chunks are cut.
#include <gtest/gtest.h>

#include "common/kv_salt.h"
#include "tests/sched/harness.h"

namespace sfi::testing {
namespace {

constexpr Policy kSkims{.sparse = false, .prefill_share = 0.25F, .prefill_floor = 0, .prefill_tail = 32};

TokenRequest RequestUnder(const Policy& policy, RequestId id, int32_t length) {
  TokenRequest request = MakeRequest(id, length, 3, /*text=*/1);
  request.policy = policy;
  return request;
}

int32_t CachedTokens(Harness& run, const TokenRequest& request) {
  run.Add(request);
  run.Drain();
  return run[request.id].cached_tokens.value_or(-1);
}

TEST(SparsePrefill, IsPlannedAndCachedAsDenseWhereTheExecutorLacksIt) {
  SchedulerOptions options = OptionsFor(600, 8, 256);
  options.limits.sparse_prefill = false;
  Harness run(options);
  EXPECT_EQ(CachedTokens(run, RequestUnder(kSkims, 1, 816)), 0);
  EXPECT_EQ(CachedTokens(run, RequestUnder(kDensePolicy, 2, 816)), 800);
}

TEST(SparsePrefill, SharesItsKvAndSnapshotsOnlyWithTheSameSetting) {
  for (const int32_t snapshots : {0, 16}) {
    SchedulerOptions options = OptionsFor(600, 8, 256);
    options.limits.num_snapshots = snapshots;
    Harness run(options);
    RequestId id = 0;
    EXPECT_EQ(CachedTokens(run, RequestUnder(kSkims, ++id, 816)), 0);
    std::vector<Policy> others(3, kSkims);
    others[0].prefill_share = 0.5F;
    others[1].prefill_floor = 300;
    others[2].prefill_tail = 16;
    others.push_back(kDensePolicy);
    for (const Policy& other : others) EXPECT_EQ(CachedTokens(run, RequestUnder(other, ++id, 816)), 0);

    TokenRequest posing = RequestUnder(kDensePolicy, ++id, 816);
    posing.cache_salt = KvSalt(RequestUnder(kSkims, 0, 816));
    EXPECT_EQ(CachedTokens(run, posing), 0);
    Policy drafts = kTinyExact;
    drafts.prefill_share = kSkims.prefill_share;
    drafts.prefill_floor = kSkims.prefill_floor;
    drafts.prefill_tail = kSkims.prefill_tail;
    EXPECT_GE(CachedTokens(run, RequestUnder(drafts, ++id, 1000)), 800) << "the next turn hits, however it decodes";
  }
}

TEST(SparsePrefill, APromptTooShortForItSharesExactKv) {
  Harness run(OptionsFor(100));
  EXPECT_EQ(CachedTokens(run, RequestUnder(kSkims, 1, 416)), 0);
  EXPECT_EQ(CachedTokens(run, RequestUnder(kDensePolicy, 2, 416)), 400);
}

TEST(SparsePrefill, ScoresNoPrompt) {
  Harness run(OptionsFor(100));
  TokenRequest request = RequestUnder(kSkims, 1, 800);
  request.scores_prompt = true;
  run.Add(request);
  EXPECT_TRUE(absl::IsInvalidArgument(run[1].error));
}

TEST(SparsePrefill, ChunksLeaveNoBlockCutInTwo) {
  Harness run(OptionsFor(200, 8, 300));
  run.Add(RequestUnder(kSkims, 1, 3000));
  int32_t blocks = 0;
  for (; !run.idle(); run.Collect()) {
    const StepPlan* plan = run.Submit();
    for (const PrefillChunk& chunk : plan->prefills)
      blocks += SparseBlocksOf(kSkims, 3000, chunk.begin, chunk.end).count();
  }
  EXPECT_EQ(blocks, SparseBlocksOf(kSkims, 3000, 0, 3000).count());
}

TEST(SparsePrefill, CostsAboutItsShareOfTheContext) {
  const auto pairs = [](const Policy& policy) {
    StepLoad load;
    load.AddPrefill(64'000, 66'048, SparseBlocksOf(policy, 100'000, 64'000, 66'048));
    return load.prefill_pairs;
  };
  EXPECT_NEAR(pairs(kSkims) / pairs(kDensePolicy), 0.3, 0.01);
}

}  // namespace
}  // namespace sfi::testing
