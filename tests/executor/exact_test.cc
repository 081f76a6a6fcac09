// Draft and verify rows, and the coverage that refreshes report. tests/parity holds coverage to a plain computation.

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/cpu/sampler.h"
#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

constexpr Policy Verifying(Policy policy) {
  policy.max_drafts = kMaxDrafts;
  return policy;
}

// Reads most of a context of 300 tokens, so that a fair share of its drafts stand.
constexpr Policy kWideExact = Verifying({.selected = 220, .recent = 32, .echo_pages = 2, .reach = 0});

Job WithPolicy(Job job, const Policy& policy) {
  job.policy = policy;
  return job;
}

Job FreeJob(int32_t prompt_length, const SamplingParams& sampling, uint32_t seed) {
  Job job = ForcedJob(prompt_length, 0, kWideExact, seed);
  job.num_tokens = 70;
  job.sampling = sampling;
  job.logit_biases = {{kPoisonToken, -100}};
  job.draft_lengths = {7, 2, 0, 5, 1, 31, 3};
  return job;
}

std::vector<int32_t> Ids(const Outcome& outcome) {
  std::vector<int32_t> ids;
  ids.reserve(outcome.tokens.size());
  for (const OutputToken& token : outcome.tokens) ids.push_back(token.token);
  return ids;
}

int32_t Total(const Outcome& outcome, int32_t OutputToken::*field) {
  int32_t total = 0;
  for (const OutputToken& token : outcome.tokens) total += token.*field;
  return total;
}

class ExactTest : public ExecutorTest {
 protected:
  void SetUp() override {
    ExecutorTest::SetUp();
    if (IsSkipped()) return;
    executor_ = Create();
  }

  // Rounding may break a tie the other way, after which two runs have nothing in common. So dense is made to follow
  // this run, and must give the same logits; and each choice must be the one that those logits and its past give.
  void ExpectDense(const Job& job, Outcome outcome) {
    Job follower = WithPolicy(job, kDensePolicy);
    follower.forced = Ids(outcome);
    const Outcome dense = RunJob(*executor_, follower);
    ASSERT_EQ(outcome.tokens.size(), dense.tokens.size());
    for (size_t i = 0; i < outcome.tokens.size(); ++i) {
      OutputToken& token = outcome.tokens[i];
      const SamplingContext past{job.sampling,
                                 job.logit_biases,
                                 job.stop_tokens,
                                 job.prompt,
                                 std::span(follower.forced).first(i),
                                 job.masks.empty() ? nullptr : job.masks[i].data()};
      EXPECT_EQ(token.sampled_token, SampleToken(token.logits, past)) << i;
      EXPECT_EQ(token.token, i < job.forced.size() ? job.forced[i] : token.sampled_token) << i;
      const double log_sum = token.logits[token.token] - token.logprob;
      double mass = 0;
      for (const float logit : token.logits) mass += std::exp(logit - log_sum);
      EXPECT_NEAR(mass, 1, 1e-3) << i;
      const std::vector<TokenLogprob> top = TopLogprobs(token.logits, log_sum, job.sampling.top_logprobs);
      EXPECT_TRUE(std::ranges::equal(token.top_logprobs, top, {}, &TokenLogprob::token, &TokenLogprob::token)) << i;
      token.kind = dense.tokens[i].kind;
      token.tokens_read = dense.tokens[i].tokens_read;
    }
    ExpectSame(follower, outcome, dense);
  }

  void ExpectRidersToChooseAsAlone(Policy policy);

  std::unique_ptr<Executor> executor_;
};

TEST_P(ExactTest, GivesTheTokensOfDense) {
  Job repeats = FreeJob(310, {.repetition_penalty = 1.1F, .frequency_penalty = 0.5F, .min_tokens = 29, .seed = 3}, 3);
  // A few tokens make up the output, so that those of one verify row change each other's penalties.
  repeats.logit_biases = {{kPoisonToken, -100}, {5, 25}, {6, 25}, {7, 25}, {8, 25}};
  repeats.stop_tokens = {8};
  const Job sampled = FreeJob(301, {.temperature = 2, .top_k = 200, .top_logprobs = 3, .seed = 2}, 2);
  const Job crossing = FreeJob(275, {.temperature = 3, .presence_penalty = 1, .seed = 4}, 4);
  int32_t rejected = 0;
  for (const Job& job : {FreeJob(300, {.temperature = 0}, 1), sampled, repeats, crossing}) {
    const Outcome outcome = RunJob(*executor_, job, {.steps_in_flight = 2});
    EXPECT_GT(Total(outcome, &OutputToken::accepted_drafts), 0);
    rejected += Total(outcome, &OutputToken::drafts) - Total(outcome, &OutputToken::accepted_drafts);
    ExpectDense(job, outcome);
    if (options_.device == Device::kCpu && options_.kv_type == KvType::kBf16) {
      EXPECT_EQ(Ids(outcome), Ids(RunJob(*executor_, WithPolicy(job, kDensePolicy))));
    }
  }
  EXPECT_GT(rejected, 0);
}

TEST_P(ExactTest, EachVerifiedTokenHasItsOwnMaskAndTheHostSeesTheDrafts) {
  std::mt19937 random(1);
  std::vector<Job> jobs = {FreeJob(300, {.temperature = 0}, 1), FreeJob(290, {.temperature = 3, .seed = 2}, 2),
                           WithPolicy(FreeJob(40, {.temperature = 3, .seed = 3}, 3), kDensePolicy)};
  for (Job& job : jobs) {
    job.masks.assign(job.num_tokens, std::vector<uint32_t>(MaskWords(config_.vocab_size)));
    for (std::vector<uint32_t>& mask : job.masks) {
      for (int32_t id = 0; id < config_.vocab_size; ++id) mask[id / 32] |= (random() % 4 > 0 ? 1U : 0U) << (id % 32);
    }
  }
  const std::vector<Outcome> outcomes = RunJobs(*executor_, jobs, {.steps_in_flight = 2});
  for (size_t index = 0; index < jobs.size(); ++index) {
    const Outcome& outcome = outcomes[index];
    ExpectDense(jobs[index], outcome);
    EXPECT_EQ(Total(outcome, &OutputToken::accepted_drafts) > 0, jobs[index].policy.Verifies());
    for (size_t at = 0, first_draft = 0; at < outcome.tokens.size(); first_draft += outcome.tokens[at++].drafts) {
      const OutputToken& first = outcome.tokens[at];
      for (int32_t i = 0; i < Min(first.accepted_drafts + 1, first.drafts); ++i) {
        EXPECT_EQ(outcome.drafted.at(first_draft + i) == outcome.tokens[at + i].token, i < first.accepted_drafts);
      }
    }
  }
}

TEST_P(ExactTest, SharesStepsWithOtherPoliciesAndPrefills) {
  Job forced = ForcedJob(333, 60, Verifying(kSmallFast), 5);
  forced.sampling.forced_acceptance = 0.8F;
  Job half_forced = FreeJob(296, {.temperature = 3, .seed = 6}, 6);
  half_forced.forced = {9, 8, 7, 6, 5, 4, 3, 2, 9, 8, 7};
  const std::vector<Job> jobs = {forced,      ForcedJob(200, 40, kSinkAndEcho, 7),
                                 half_forced, ForcedJob(90, 20, kDensePolicy, 8),
                                 forced,      FreeJob(400, {.temperature = 3, .seed = 9}, 9)};
  const std::vector<Outcome> outcomes = RunJobs(*executor_, jobs, {.chunk_tokens = 50, .steps_in_flight = 2});
  for (size_t i = 0; i < jobs.size(); ++i) {
    if (jobs[i].policy.Verifies()) {
      ExpectDense(jobs[i], outcomes[i]);
    } else {
      ExpectSame(jobs[i], outcomes[i], RunJob(*executor_, jobs[i]));
    }
  }
}

TEST_P(ExactTest, ReportsItsStepsAndFollowsAForcedAcceptance) {
  Job job = ForcedJob(190, 120, Verifying(kSmallFast), 1);
  job.sampling = {.seed = 11, .forced_acceptance = 0.8F};
  const Outcome outcome = RunJob(*executor_, job, {.steps_in_flight = 2});
  bool has_selection = false;
  size_t first_draft = 0;
  for (size_t i = 1; i < outcome.tokens.size(); i += 1 + outcome.tokens[i].accepted_drafts) {
    const OutputToken& first = outcome.tokens[i];
    const auto length = static_cast<int32_t>(job.prompt.size() + i);
    EXPECT_EQ(first.kind, KindOfVerify(job.policy.SelectsAt(length), has_selection)) << i;
    EXPECT_EQ(first.tokens_read, length + first.drafts) << i;
    has_selection |= IsRefresh(first.kind);
    int32_t standing = 0;
    while (standing < first.drafts && outcome.drafted[first_draft + standing] == kStandingDraft) ++standing;
    first_draft += first.drafts;
    ASSERT_EQ(first.accepted_drafts, standing) << i;
    for (const OutputToken& token : std::span(outcome.tokens).subspan(i + 1, standing)) {
      EXPECT_EQ(token.kind, StepKind::kVerified);
      EXPECT_EQ(token.tokens_read, 0);
    }
  }
  EXPECT_GT(Total(outcome, &OutputToken::accepted_drafts), 50);
}

TEST_P(ExactTest, VerifiesCopiesOfEveryWidthWithoutASelection) {
  const Job job = FreeJob(300, {.temperature = 3, .frequency_penalty = 0.3F, .seed = 1}, 1);
  std::vector<Job> jobs;
  for (const int32_t copies : {1, 3, 6, 11, 15, 22, kMaxDrafts}) {
    Job& copying = jobs.emplace_back(job);
    copying.selection_sizes = {-1};
    copying.copies = copies;
    copying.foretold = Ids(RunJob(*executor_, WithPolicy(job, kDensePolicy)));
    copying.foretold[40] = 2;
  }
  const std::vector<Outcome> outcomes = RunJobs(*executor_, jobs);
  for (size_t i = 0; i < jobs.size(); ++i) {
    ExpectDense(jobs[i], outcomes[i]);
    EXPECT_EQ(outcomes[i].tokens[1].kind, StepKind::kDense);
    EXPECT_EQ(outcomes[i].tokens[1].drafts, Min(jobs[i].copies, executor_->limits().max_drafts));
    EXPECT_GT(Total(outcomes[i], &OutputToken::accepted_drafts), 5);
  }
}

// Its first selection comes a token later than that of a policy that does not verify, which this one's view ignores.
constexpr Policy kSinkAndWindow{.anchored = false,
                                .summary = false,
                                .sink = 41,
                                .selected = 0,
                                .recent = 16,
                                .echo_pages = 3,
                                .min_gap = kNever,
                                .max_gap = kNever};

TEST_P(ExactTest, DraftsAreFastStepsWithTheSamplersMargins) {
  const int32_t drafts = std::min(12, executor_->limits().max_drafts);
  int32_t same = 0;
  int32_t led_by_top_p = 0;
  for (uint32_t seed = 0; seed < 24; ++seed) {
    Job job = ForcedJob(150, drafts + 3, Verifying(kSinkAndWindow), seed);
    job.draft_lengths = {0, drafts};
    const uint64_t warmth = seed / 2 % 4;
    job.sampling = {.temperature = 0.3F * static_cast<float>(warmth), .top_p = seed % 2 == 0 ? 1 : 0.3F, .seed = seed};
    const Outcome exact = RunJob(*executor_, job);
    // So that its fast steps begin at the same token.
    Job later = WithPolicy(job, kSinkAndWindow);
    later.prompt.push_back(later.forced.front());
    later.forced.erase(later.forced.begin());
    const Outcome fast = RunJob(*executor_, later);
    for (int32_t i = 0; i < drafts; ++i) {
      const OutputToken& step = fast.tokens[i + 1];
      EXPECT_EQ(exact.draft_tokens_read.at(i), step.tokens_read);
      const SamplingContext past{job.sampling, {}, {}, later.prompt, std::span(later.forced).first(i + 1)};
      const Choice expected = Choose(step.logits, past);
      same += exact.choices[i].token == expected.token &&
              std::abs(exact.choices[i].margin - expected.margin) < 0.1 + 0.05 * expected.margin;
      SamplingParams unfiltered = job.sampling;
      unfiltered.top_p = 1;
      led_by_top_p +=
          expected.margin > 0.3 + Choose(step.logits, {unfiltered, {}, {}, past.prompt, past.output}).margin;
    }
  }
  EXPECT_GE(same, 24 * drafts * 9 / 10);  // rounding may break a tie
  EXPECT_GT(led_by_top_p, 0);
}

void ExactTest::ExpectRidersToChooseAsAlone(Policy policy) {
  policy.echo_pages = 0;  // riders share those of their row's first token
  Job job = FreeJob(400, {.temperature = 1, .presence_penalty = 1, .seed = 5}, 5);
  job.policy = policy;
  job.num_tokens = 17;
  const int32_t drafts = std::min(14, executor_->limits().max_drafts);
  job.draft_lengths = {0, drafts};
  const Outcome alone = RunJob(*executor_, job);
  job.foretold = {0, 0};
  for (int32_t i = 0; i < job.num_tokens; ++i) job.foretold.push_back(i < drafts ? alone.choices[i].token : 0);
  for (const int32_t riders : {1, std::min(4, drafts - 1), drafts / 2}) {
    job.riders = riders;
    const Outcome riding = RunJob(*executor_, job);
    EXPECT_EQ(riding.draft_tokens_read.front(), alone.draft_tokens_read.front() + riders);
    ExpectDense(job, riding);
    // After a near tie that rounding may break, the two have nothing in common.
    for (int32_t i = 0; i < drafts && alone.choices[i].margin > 0.2; ++i) {
      EXPECT_EQ(riding.choices[i].token, alone.choices[i].token) << i;
      EXPECT_NEAR(riding.choices[i].margin, alone.choices[i].margin, 0.2 + 0.05 * alone.choices[i].margin) << i;
    }
  }
}

TEST_P(ExactTest, RidersChooseAsDraftRowsOfOneTokenDo) { ExpectRidersToChooseAsAlone(Verifying(kSummarising)); }

TEST_P(ExactTest, RidersDoSoWhereSizesDifferByLayer) {
  options_.layer_budgets = true;
  executor_ = Create();
  ExpectRidersToChooseAsAlone(Verifying(kSmallPyramid));
}

TEST_P(ExactTest, KeepsASelectionOrChangesItsSizeAsItIsTold) {
  Job job = ForcedJob(500, 20, Verifying(kSummarising), 1);
  job.policy.echo_pages = 0;
  job.sampling.forced_acceptance = 0;
  job.draft_lengths = {1};
  job.selection_sizes = {40, -1, 160, 80};
  const Outcome outcome = RunJob(*executor_, job);
  ExpectDense(job, outcome);
  EXPECT_EQ(outcome.tokens[2].kind, StepKind::kDense);
  // The window starts at 464 throughout. Besides it and the selection there are the sink and the summary.
  for (const auto& [row, selected] : {std::pair{0, 40}, {1, 40}, {2, 160}, {3, 80}}) {
    EXPECT_EQ(outcome.draft_tokens_read[row], 4 + selected + 1 + (502 + row - 464)) << row;
  }
  EXPECT_GT(outcome.tokens[4].coverage.value_or(0), outcome.tokens[3].coverage.value_or(1));
}

TEST_P(ExactTest, SelectsAndMeasuresFromItsFirstQuery) {
  // With every draft rejected, the first queries are those of a run that selects in every step.
  Policy always_slow = kSmallFast;
  always_slow.min_gap = always_slow.max_gap = 1;
  Job job = ForcedJob(400, 30, Verifying(kSmallFast), 1);
  job.sampling.forced_acceptance = 0;
  const Outcome exact = RunJob(*executor_, job, {.steps_in_flight = 2});
  const Outcome slow = RunJob(*executor_, WithPolicy(job, always_slow));
  double error = 0;
  for (int32_t i = 2; i < job.num_tokens; ++i) {
    error += std::abs(exact.tokens[i].coverage.value_or(NAN) - slow.tokens[i].coverage.value_or(NAN));
  }
  EXPECT_LT(error / job.num_tokens, options_.device == Device::kCpu ? 0.003 : 0.02);
}

TEST_P(ExactTest, ARowThatIsNotFiniteFailsAlone) {
  std::vector<Job> jobs = {ForcedJob(300, 30, Verifying(kSmallFast), 1), FreeJob(300, {.temperature = 3}, 2)};
  jobs[0].sampling.forced_acceptance = 1;
  jobs[0].forced[11] = kPoisonToken;
  const std::vector<Outcome> outcomes = RunJobs(*executor_, jobs, {.steps_in_flight = 2});
  EXPECT_EQ(outcomes[0].tokens.size(), 10);
  EXPECT_EQ(outcomes[0].non_finite_steps, 1);
  ExpectDense(jobs[1], outcomes[1]);
}

class CoverageTest : public ExecutorTest {};

TEST_P(CoverageTest, ComesWithEachRefreshThatReplacesASelectionAndGrowsWithSelected) {
  const auto executor = Create();
  Policy wider = kSmallFast;
  wider.selected = 300;
  const std::vector<Job> jobs = {ForcedJob(500, 60, kSmallFast, 1), ForcedJob(500, 60, wider, 1),
                                 ForcedJob(180, 60, kSmallFast, 2), ForcedJob(300, 10, kDensePolicy, 3)};
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.steps_in_flight = 2});
  const auto measured = [](const OutputToken& token) { return token.coverage.has_value(); };
  std::vector<double> sums;
  for (const Outcome& outcome : outcomes) {
    sums.push_back(0);
    for (const OutputToken& token : outcome.tokens) {
      EXPECT_EQ(measured(token), IsRefresh(token.kind) && token.kind != StepKind::kRefreshFirst);
      EXPECT_GT(token.coverage.value_or(1), 0);
      EXPECT_LE(token.coverage.value_or(1), 1);
      sums.back() += token.coverage.value_or(0);
    }
  }
  EXPECT_GT(sums[1], 1.5 * sums[0]);
}

INSTANTIATE_TEST_SUITE_P(, ExactTest, OnBothDevices(AttentionShapes()), TargetName);
INSTANTIATE_TEST_SUITE_P(Fp8, ExactTest, OnBothDevices({Fp8Shapes()[0], Fp8Shapes()[2]}), TargetName);
INSTANTIATE_TEST_SUITE_P(, CoverageTest, OnBothDevices({AttentionShapes()[2]}), TargetName);

}  // namespace
}  // namespace sfi
