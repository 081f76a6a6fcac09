// What keeps a stream's tokens coming while other requests bring their prompts.
#include <gtest/gtest.h>

#include <algorithm>

#include "tests/sched/harness.h"

namespace sfi::testing {
namespace {

constexpr RequestId kStream = 100;
constexpr int32_t kPausedLength = 40 * kPageTokens;

// The pool holds two of three paused conversations, and a stream is running.
class HostTierTest : public ::testing::Test {
 protected:
  HostTierTest() {
    for (const RequestId id : {1, 2, 3}) {
      run_.Add(MakeRequest(id, kPausedLength, 1, /*text=*/id));
      run_.Drain();
    }
    run_.Add(MakeRequest(kStream, 8, 60, kStream));
    while (run_[kStream].tokens.size() < 20) run_.Step();
  }

  static SchedulerOptions Options() {
    SchedulerOptions options = OptionsFor(96);
    options.limits.num_host_pages = 200;
    return options;
  }

  Harness run_{Options()};
};

TEST_F(HostTierTest, AStreamGoesOnWhileAnotherRequestsPagesArrive) {
  run_.executor().StallTransfers();
  const TokenRequest turn = MakeRequest(4, kPausedLength + 20, 5, /*text=*/1);
  run_.Add(turn);
  while (run_[kStream].tokens.size() < 58) run_.Step();
  EXPECT_EQ(run_[4].cached_tokens, kPausedLength);
  EXPECT_TRUE(run_[4].tokens.empty()) << "a step has waited for the transfers";
  run_.Drain();
  EXPECT_EQ(run_[4].tokens, SoloDenseOutput(turn));
}

TEST_F(HostTierTest, PagesOfARequestThatIsCancelledOnTheirWayServeTheNext) {
  run_.executor().StallTransfers();
  run_.Add(MakeRequest(4, kPausedLength + 20, 5, /*text=*/1));
  run_.Step();
  run_.Step();
  ASSERT_TRUE(run_.executor().has_transfers());
  run_.Cancel(4);
  const TokenRequest retry = MakeRequest(5, kPausedLength + 20, 5, /*text=*/1);
  run_.Add(retry);
  run_.Drain();
  EXPECT_EQ(run_[5].cached_tokens, kPausedLength);
  EXPECT_EQ(run_[5].tokens, SoloDenseOutput(retry));
}

TEST_F(HostTierTest, TheTierStopsGrowingWhenTheMachineRunsShort) {
  run_.executor().RunShortOfHostMemory();
  run_.Drain();
  const int32_t used = run_.executor().used_host_pages();
  const int64_t evicted = run_.executor().CopiesFrom(Store::kDevicePages);
  run_.Add(MakeRequest(4, kPausedLength, 1, /*text=*/4));
  run_.Drain();
  EXPECT_EQ(run_.executor().used_host_pages(), used);
  EXPECT_GT(run_.executor().CopiesFrom(Store::kDevicePages), evicted);
}

// Attention dominates, so a chunk's time grows with its context.
TEST(StepTime, ChunksShrinkWithTheirContextOnlyWhileAnotherRequestDecodes) {
  SchedulerOptions options = OptionsFor(1024, /*max_num_seqs=*/2, /*max_num_batched_tokens=*/2048);
  options.limits.device = Device::kCuda;
  options.limits.weight_bytes = int64_t{1} << 32U;
  options.limits.page_bytes = int64_t{1} << 25U;
  options.least_prefill = 32;
  const StepCosts costs(options.limits);
  for (const bool has_stream : {false, true}) {
    Harness run(options);
    if (has_stream) run.Add(MakeRequest(kStream, 8, 2000, kStream));
    run.Step();
    run.Add(MakeRequest(1, 12'000, 1, /*text=*/1));
    std::vector<int32_t> sizes;
    double longest = 0;
    for (; !run[1].finish; run.Collect()) {
      const StepPlan* plan = run.Submit();
      if (plan == nullptr || plan->prefills.empty()) continue;
      sizes.push_back(plan->prefills[0].end - plan->prefills[0].begin);
      longest = std::max(longest, costs.Seconds(run.executor().last_load()));
    }
    const int32_t last_whole = sizes[sizes.size() - 2];
    if (has_stream) {
      EXPECT_NEAR(longest, options.longest_step_seconds, 0.002);
      EXPECT_GT(sizes.front(), 4 * last_whole);
    } else {
      EXPECT_EQ(last_whole, 2048);
    }
  }
}

}  // namespace
}  // namespace sfi::testing
