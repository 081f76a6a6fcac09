// How the scheduler runs a policy that verifies. The simulation covers its mixing with everything else.
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>

#include "tests/sched/harness.h"

namespace sfi::testing {
namespace {

using Ints = std::vector<int32_t>;

TokenRequest ExactRequest(RequestId id, int32_t prompt_length, int32_t max_tokens, float acceptance) {
  TokenRequest request = MakeRequest(id, prompt_length, max_tokens, /*text=*/id);
  request.policy = kTinyExact;
  request.sampling.forced_acceptance = acceptance;
  return request;
}

Transcript RunAlone(const TokenRequest& request, const SchedulerOptions& options = OptionsFor(100)) {
  Harness run(options);
  run.Add(request);
  run.Drain();
  EXPECT_EQ(run[request.id].tokens, SoloDenseOutput(request));
  return run[request.id];
}

TEST(Drafting, BeginsAfterTheFirstSelectionAndEndsAtMaxTokens) {
  // A token from the prefill, two from dense steps, one from the first selection, and then 8 + 8 + 4.
  const Transcript transcript = RunAlone(ExactRequest(1, 50, 24, 1));
  EXPECT_EQ(transcript.Count(StepKind::kDense), 2);
  EXPECT_EQ(transcript.Count(StepKind::kRefreshFirst), 1);
  EXPECT_EQ(transcript.draft_lengths, (Ints{7, 7, 3}));
}

TEST(Drafting, LengthFollowsAcceptance) {
  const auto mean_length = [](float acceptance) {
    const Ints lengths = RunAlone(ExactRequest(1, 60, 1000, acceptance)).draft_lengths;
    return std::reduce(lengths.begin(), lengths.end(), 0.0) / static_cast<double>(lengths.size());
  };
  EXPECT_GT(mean_length(0.9F), 6);
  EXPECT_NEAR(mean_length(0.7F), 3, 0.7);
  EXPECT_LT(mean_length(0.1F), 1.1);
}

TEST(Drafting, LengthRecovers) {
  DraftLength length;
  for (int i = 0; i < 100; ++i) length.Record(length.Choose(kMaxDrafts), 0);
  EXPECT_EQ(length.Choose(kMaxDrafts), 1);
  for (int i = 0; i < 15; ++i) length.Record(length.Choose(kMaxDrafts), length.Choose(kMaxDrafts));
  EXPECT_EQ(length.Choose(kMaxDrafts), kMaxDrafts);
}

TEST(Drafting, KeepsToThePolicysLimit) {
  TokenRequest request = ExactRequest(1, 60, 10, 1);
  request.policy.max_drafts = 2;
  EXPECT_EQ(RunAlone(request, OptionsFor(100)).draft_lengths, (Ints{2, 2, 2}));
}

TEST(Drafting, GoesOnBeforeAVerifyRowIsCommitted) {
  Harness run(OptionsFor(100));
  run.Add(ExactRequest(1, 60, 200, 0.8F));
  ASSERT_NE(run.Submit(), nullptr);
  for (int step = 0; step < 100; ++step) {
    ASSERT_NE(run.Submit(), nullptr) << step;
    run.Collect();
  }
}

TEST(Drafting, VerifiedKvEntersThePrefixCache) {
  Harness run(OptionsFor(100));
  const TokenRequest first = ExactRequest(1, 60, 101, 0.7F);
  run.Add(first);
  run.Drain();
  TokenRequest next = MakeRequest(2, 60, 5, /*text=*/1);
  next.prompt.insert(next.prompt.end(), run[1].tokens.begin(), run[1].tokens.end());
  next.prompt.resize(200, 1);
  run.Add(next);
  run.Drain();
  EXPECT_EQ(run[2].cached_tokens, 160);
  EXPECT_EQ(run[2].tokens, SoloDenseOutput(next));
}

}  // namespace
}  // namespace sfi::testing
