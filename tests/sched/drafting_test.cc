// How the scheduler runs a policy that verifies. The simulation covers its mixing with everything else. Times here are
// those of a made-up device, and no clock is read.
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

// It drafts only where that pays.
TokenRequest PricedRequest(RequestId id, int32_t prompt_length, int32_t max_tokens, float acceptance) {
  TokenRequest request = ExactRequest(id, prompt_length, max_tokens, acceptance);
  request.policy.always_draft = false;
  return request;
}

// Its output repeats no token, so nothing is copied.
TokenRequest WithNewText(TokenRequest request) {
  for (int32_t i = 0; i < request.max_tokens; ++i) request.forced_tokens.push_back(100 + i);
  return request;
}

TokenRequest Dense(TokenRequest request) {
  request.policy = kDensePolicy;
  return request;
}

Transcript RunAlone(const TokenRequest& request, const SchedulerOptions& options = OptionsFor(100)) {
  Harness run(options);
  run.Add(request);
  run.Drain();
  EXPECT_EQ(run[request.id].tokens, SoloDenseOutput(request));
  return run[request.id];
}

// Its limits say that 1,000 tokens of context take as long to read as the weights.
SchedulerOptions GpuOptions() {
  SchedulerOptions options = OptionsFor(2000, 8, 512);
  options.limits.device = Device::kCuda;
  options.limits.read_bytes_per_s = 1e12;
  options.limits.weight_bytes = 2'000'000'000;
  options.limits.page_bytes = 32'000'000;
  return options;
}

// `context_cost` is 1 if those limits are true.
std::function<double(const StepLoad&)> Gpu(double context_cost = 1) {
  return [context_cost](const StepLoad& load) {
    const double read =
        load.dense_context + load.sparse_context + 0.01 * load.shared_context + load.selecting_context / 2;
    return 2.4e-3 + (load.awaited ? 1e-4 : 0) + (load.wide ? 2e-4 : 0) + 1e-5 * load.decode_tokens +
           2e-6 * context_cost * read + 4e-4 * load.prefill_tokens;
  };
}

struct Timed {
  Transcript transcript;
  double seconds;  // after the first token
};

Timed RunTimed(const TokenRequest& request, double context_cost = 1) {
  Harness run(GpuOptions());
  run.TimeSteps(Gpu(context_cost));
  run.Add(request);
  while (run[request.id].tokens.empty()) run.Step();
  const double prefill_seconds = run.seconds();
  run.Drain();
  EXPECT_EQ(run[request.id].tokens, SoloDenseOutput(request));
  return {run[request.id], run.seconds() - prefill_seconds};
}

double Speedup(const TokenRequest& request, double context_cost = 1) {
  return RunTimed(Dense(request), context_cost).seconds / RunTimed(request, context_cost).seconds;
}

double Mean(const Ints& values) {
  return std::reduce(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

TEST(Drafting, BeginsAfterTheFirstSelectionAndEndsAtMaxTokens) {
  TokenRequest request = WithNewText(ExactRequest(1, 50, 24, 1));
  request.policy.max_drafts = 7;
  // It could select for its fourth token, but that step was planned ahead. After the fifth come 8 + 8 + 3.
  const Transcript transcript = RunAlone(request);
  EXPECT_EQ(transcript.kinds[4], StepKind::kRefreshFirst);
  EXPECT_EQ(transcript.draft_lengths, (Ints{7, 7, 2}));
}

TEST(Drafting, KeepsToTheDevicesLimit) {
  SchedulerOptions options = OptionsFor(100);
  options.limits.max_drafts = 15;
  EXPECT_EQ(std::ranges::max(RunAlone(ExactRequest(1, 60, 100, 1), options).draft_lengths), 15);
}

TEST(Drafting, LengthFollowsAcceptance) {
  const auto mean_length = [](float acceptance) {
    return Mean(RunTimed(PricedRequest(1, 8000, 600, acceptance)).transcript.draft_lengths);
  };
  EXPECT_GT(mean_length(1), 20);
  EXPECT_LT(mean_length(0.9F), 12);
  EXPECT_LT(mean_length(0.5F), 3);
}

TEST(Drafting, StopsWhereTheMarginsMakeAMissLikelyAndReplaysARecord) {
  TokenRequest request = PricedRequest(1, 8000, 600, -1);
  for (int32_t i = 0; i < request.max_tokens; ++i) {
    request.forced_tokens.push_back(100 + i);
    request.replayed_drafts.push_back(i % 10 < 8 ? DraftOutcome{9, true}
                                                 : DraftOutcome{0.01F, i % 10 == 9 || i % 20 < 10});
  }
  const Transcript transcript = RunTimed(request).transcript;
  TokenRequest blind = request;
  for (DraftOutcome& outcome : blind.replayed_drafts) outcome.margin = 9;
  const auto wasted = [](const Transcript& own) { return own.draft_steps - own.accepted_drafts; };
  EXPECT_GT(transcript.accepted_drafts, 450);
  EXPECT_LT(wasted(transcript), 0.7 * wasted(RunTimed(blind).transcript));
  for (size_t i = 0; i < transcript.outcomes.size(); ++i) {
    EXPECT_EQ(transcript.outcomes[i].value_or(request.replayed_drafts[i]), request.replayed_drafts[i]) << i;
  }
  EXPECT_GT(std::ranges::count(transcript.outcomes, DraftOutcome{0.01F, false}), 20);
}

TEST(Drafting, CostsLittleWhenNoDraftStands) {
  for (const int32_t context : {200, 1000, 3000, 20'000})
    EXPECT_GT(Speedup(PricedRequest(1, context, 400, 0)), 0.97) << context;
}

TEST(Drafting, ComesBackAfterABadSpell) {
  TokenRequest request = PricedRequest(1, 8000, 1000, -1);
  for (int32_t i = 0; i < request.max_tokens; ++i) {
    request.forced_tokens.push_back(100 + i);
    request.replayed_drafts.push_back({3, i >= 100});
  }
  EXPECT_GT(RunTimed(request).transcript.accepted_drafts, 700);
}

TEST(Drafting, FollowsTheTimesOfTheDeviceAndNotItsLimits) {
  const TokenRequest request = PricedRequest(1, 4000, 1000, 0.9F);
  EXPECT_GT(Speedup(request), 1.8);
  EXPECT_GT(RunTimed(request).transcript.draft_steps, 700);
  EXPECT_LT(RunTimed(request, /*context_cost=*/0.02).transcript.draft_steps, 100);
}

TEST(Drafting, LeavesPlainStepsInFlightWhenItDoesNotPay) {
  Harness run(GpuOptions());
  run.Add(WithNewText(PricedRequest(1, 60, 200, 0.9F)));
  ASSERT_NE(run.Submit(), nullptr);
  int ahead = 0;
  for (int step = 0; step < 100; ++step) {
    while (run.Submit() != nullptr) ahead += run.in_flight() > 1 ? 1 : 0;
    run.Collect();
  }
  EXPECT_GT(ahead, 85);
  EXPECT_EQ(run[1].draft_steps, 0);
}

TEST(Drafting, CopiesNeedNoSelection) {
  TokenRequest request = PricedRequest(1, 400, 300, 0);
  request.policy.selected = 1000;
  request.forced_tokens.assign(request.prompt.begin() + 50, request.prompt.begin() + 350);
  request.forced_tokens[150] = 99;
  const Transcript transcript = RunTimed(request).transcript;
  EXPECT_EQ(transcript.draft_steps, 0);
  EXPECT_GT(transcript.accepted_drafts, 270);
  EXPECT_EQ(std::ranges::max(transcript.draft_lengths), kMaxDrafts);
}

TEST(Drafting, ShortCopiesRideInDraftRows) {
  TokenRequest request = PricedRequest(1, 8000, 600, 1);
  for (int32_t i = 0; i < 600; ++i) request.prompt[i] = 100 + i;
  for (int32_t i = 0; i < 600; ++i) request.forced_tokens.push_back(100 + i / 8 * 56 % 592 + i % 8);
  const Transcript transcript = RunTimed(request).transcript;
  EXPECT_GT(transcript.accepted_drafts, 2 * transcript.draft_steps);
  EXPECT_GT(Mean(transcript.draft_lengths), 16);
}

TEST(Drafting, SelectsAgainSoonerWhenDraftsFall) {
  const auto selections = [](float acceptance) {
    return RunTimed(PricedRequest(1, 8000, 1000, acceptance)).transcript.Count(StepKind::kRefreshVerify);
  };
  EXPECT_GT(selections(1), 2);
  EXPECT_GT(selections(0.8F), 2 * selections(1));
}

TEST(Drafting, HoldsNoStreamUpWhileAnotherPromptIsPrefilled) {
  Harness run(GpuOptions());
  run.TimeSteps(Gpu());
  run.Add(PricedRequest(1, 8000, 1000, 0.95F));
  while (run[1].accepted_drafts < 50) run.Step();
  run.Add(MakeRequest(2, 10'000, 1, /*text=*/2));
  while (!run[2].finish) {
    const size_t before = run[1].tokens.size();
    const double began = run.seconds();
    run.Step();
    if (run[1].tokens.size() == before) {
      EXPECT_LT(run.seconds() - began, GpuOptions().longest_step_seconds) << "a long step has only drafted";
    }
  }
  const int32_t steps_before = run[1].draft_steps;
  run.Drain();
  EXPECT_GT(run[1].draft_steps, steps_before + 100);
}

TEST(Drafting, GivesUpItsSelectionBeforeAnyoneIsPreempted) {
  Harness run(OptionsFor(20));
  run.Add(ExactRequest(1, 60, 260, 0.9F));
  run.Drain();
  EXPECT_GT(run[1].draft_steps, 50);
  EXPECT_EQ(run[1].tokens, SoloDenseOutput(run[1].request));
  EXPECT_EQ(run.load().preemptions, 0);
}

TEST(Drafting, GivesUpALargeSelectionForARequestThatWaits) {
  SchedulerOptions options = OptionsFor(60);
  options.max_packed_pages = 17;
  Harness run(options);
  TokenRequest first = WithNewText(ExactRequest(1, 400, 200, 1));
  first.policy.selected = 252;
  run.Add(first);
  while (run[1].draft_steps == 0 && !run[1].finish) run.Step();
  run.Add(MakeRequest(2, 300, 4, /*text=*/2));
  while (!run[2].finish) run.Step();
  EXPECT_FALSE(run[1].finish);
  run.Drain();
  EXPECT_EQ(run[1].Count(StepKind::kRefreshFirst), 2);
  EXPECT_EQ(run.load().preemptions, 0);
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

TEST(CopyFinder, TakesTheLongestMatchAndFollowsItThroughDrafts) {
  CopyFinder finder(Ints{1, 2, 3, 4, 5, 9, 2, 3, 7, 8, 1, 2, 3});
  EXPECT_EQ(finder.match().length, 3);
  EXPECT_EQ(finder.Foretell(), 4);
  finder.PushDraft(7);
  EXPECT_EQ(finder.Foretell(), 8);
  finder.PushDraft(0);
  EXPECT_EQ(finder.match().length, 0);
  finder.KeepDrafts(0);
  finder.Append(4);
  EXPECT_EQ(finder.match().length, 4);
  for (const int32_t token : {20, 21, 22, 20, 21}) finder.Append(token);
  for (int i = 0; i < 3; ++i) finder.PushDraft(finder.Foretell());
  EXPECT_EQ(finder.Foretell(), 22) << "a copy that reaches the end repeats itself";
}

TEST(CopyFinder, EqualMatchesVote) {
  const CopyFinder finder(Ints{1, 5, 10, 1, 5, 11, 1, 6, 12, 1});
  EXPECT_EQ(finder.Foretell(), 5);
  EXPECT_NEAR(finder.match().share, 0.66, 0.03);
}

TEST(StepCosts, LearnEachTermDespiteStepsThatWereHeldUp) {
  StepCosts costs(GpuOptions().limits);
  const auto truth = [](const StepLoad& load) { return 7 * Gpu(0.3)(load); };
  std::mt19937 random(1);
  const auto random_load = [&random] {
    StepLoad load;
    for (size_t rows = 1 + random() % 12; rows > 0; --rows) {
      load.AddDecode(static_cast<int32_t>(random() % 9000), static_cast<int32_t>(1 + random() % 8), random() % 2 == 0);
    }
    return load;
  };
  for (int step = 0; step < 300; ++step) {
    const StepLoad load = random_load();
    costs.Observe(load, truth(load) * (step % 40 == 0 ? 30 : 1));
  }
  for (int trial = 0; trial < 20; ++trial) {
    const StepLoad load = random_load();
    EXPECT_NEAR(costs.Seconds(load) / truth(load), 1, 0.08);
  }
}

}  // namespace
}  // namespace sfi::testing
