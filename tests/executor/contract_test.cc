// What an executor reports about itself and its steps.

#include <algorithm>
#include <map>

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

class ContractTest : public ExecutorTest {};

TEST_P(ContractTest, LimitsFollowTheOptions) {
  options_.max_model_len = 1000;
  const auto executor = Create();
  const WorkerLimits& limits = executor->limits();
  EXPECT_EQ(limits.device, options_.device);
  EXPECT_FALSE(limits.device_name.empty());
  EXPECT_EQ(limits.vocab_size, config_.vocab_size);
  EXPECT_EQ(limits.num_pages, options_.num_pages_override);
  EXPECT_EQ(limits.max_model_len, 1000);
  EXPECT_EQ(limits.max_num_seqs, options_.max_num_seqs);
  EXPECT_EQ(limits.max_num_batched_tokens, options_.max_num_batched_tokens);
  EXPECT_GE(limits.selector_tokens, 1008);
  EXPECT_EQ(limits.page_bytes, (KvLayout{2, 1, config_.num_kv_heads, config_.head_dim}.PageBytes(KvType::kBf16)));
  EXPECT_GE(executor->preferred_steps_in_flight(), 1);
  EXPECT_LE(executor->preferred_steps_in_flight(), kMaxStepsInFlight);
}

TEST_P(ContractTest, AContextThatCannotFitIsRefusedWithTheFlagToChange) {
  for (const auto& [length, pages] : {std::pair(kTestContext + 1, 800), std::pair(1000, 10)}) {
    options_.max_model_len = length;
    options_.num_pages_override = pages;
    const absl::Status status = CreateTestExecutor(options_, config_, weights_, [](int64_t, int64_t) {}).status();
    EXPECT_NE(status.message().find("--max-model-len"), std::string::npos) << status;
  }
}

TEST_P(ContractTest, LoadingReportsProgressToTheEnd) {
  std::vector<int64_t> loaded;
  int64_t total = 0;
  const auto on_progress = [&](int64_t loaded_bytes, int64_t total_bytes) {
    loaded.push_back(loaded_bytes);
    total = total_bytes;
  };
  ASSERT_TRUE(CreateTestExecutor(options_, config_, weights_, on_progress).ok());
  ASSERT_GT(loaded.size(), 1);
  EXPECT_TRUE(std::ranges::is_sorted(loaded));
  EXPECT_EQ(loaded.back(), total);
}

TEST_P(ContractTest, StepsFollowTheTriggerOnSampledTokens) {
  // With two steps in flight, the executor must see for itself which sampled tokens are boundaries.
  const auto executor = Create();
  std::vector<Job> jobs = {ForcedJob(300, 1, kSmallFast, 1), ForcedJob(170, 1, kSmallFast, 2),
                           ForcedJob(250, 1, kSmallPaper, 3), ForcedJob(250, 1, kDensePolicy, 4),
                           ForcedJob(280, 1, kSummarising, 5)};
  for (Job& job : jobs) {
    job.num_tokens = 150;
    job.sampling.temperature = 2;
    job.logit_biases = {{kPoisonToken, -100}};
  }
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.steps_in_flight = 2});

  std::map<StepKind, int> seen;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Policy& policy = jobs[i].policy;
    const std::vector<OutputToken>& tokens = outcomes[i].tokens;
    ASSERT_EQ(tokens.size(), 150);
    auto length = static_cast<int32_t>(jobs[i].prompt.size());
    int32_t selected_at = policy.SelectsAt(length) ? length : 0;
    for (size_t step = 0; step < tokens.size(); ++step, ++length) {
      const OutputToken& token = tokens[step];
      const StepKind kind = step == 0
                                ? StepKind::kPrefill
                                : DecideStep(policy, length, selected_at, IsBoundaryToken(tokens[step - 1].token));
      ++seen[kind];
      ASSERT_EQ(token.kind, kind) << "job " << i << ", step " << step;
      ASSERT_EQ(token.context_tokens, length);
      if (IsRefresh(kind)) selected_at = length;
      const FastView view = kind == StepKind::kFast ? ViewOfFastStep(policy, length, selected_at) : FastView{0, 0};
      const int32_t echoed = token.tokens_read - view.packed_tokens - view.summaries - (length - view.window_start);
      ASSERT_EQ(echoed % kPageTokens, 0);
      ASSERT_GE(echoed, 0);
      ASSERT_LE(echoed, kind == StepKind::kFast ? policy.echo_pages * kPageTokens : 0);
    }
    // Forcing the same tokens must give the same steps and logits: what was sampled is what was forwarded.
    Job forced = jobs[i];
    forced.forced.clear();
    for (const OutputToken& token : tokens) forced.forced.push_back(token.token);
    ExpectSame(forced, outcomes[i], RunJob(*executor, forced));
  }
  EXPECT_EQ(seen.size(), 6) << "every kind of step must occur";
}

TEST_P(ContractTest, LogitsComeBackOnlyWhereAsked) {
  std::vector<Job> jobs = {ForcedJob(20, 3, kDensePolicy, 1), ForcedJob(30, 3, kDensePolicy, 2)};
  jobs[0].return_logits = false;
  const auto executor = Create();
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs);
  ASSERT_EQ(outcomes[0].tokens.size(), 3);
  for (const OutputToken& token : outcomes[0].tokens) EXPECT_TRUE(token.logits.empty());
  ExpectSame(jobs[1], outcomes[1], RunJob(*executor, jobs[1]));
}

TEST_P(ContractTest, AScoredPromptGivesTheLogitsOfDecodingIt) {
  constexpr int32_t kLength = 70;
  const Job job = ForcedJob(1, kLength, kDensePolicy, 1);
  const auto executor = Create();
  const Outcome decoded = RunJob(*executor, job);
  SlotStart start{.tokens = job.prompt, .prompt_length = kLength, .prefill_length = kLength, .policy = kDensePolicy};
  start.tokens.insert(start.tokens.end(), job.forced.begin(), job.forced.end() - 1);
  start.return_logits = start.scores_prompt = true;
  StepPlan plan{.starts = {start}};
  for (int32_t page = 0; page < PagesFor(kLength); ++page) plan.context_pages.push_back({.index = page, .page = page});
  Outcome scored;
  for (const auto& [begin, end] : {std::pair(0, 1), {1, 41}, {41, kLength}}) {
    plan.prefills = {{.begin = begin, .end = end}};
    executor->Submit(std::exchange(plan, {}));
    std::ranges::copy(executor->Collect().rows.at(0).tokens, std::back_inserter(scored.tokens));
  }
  ASSERT_EQ(scored.tokens.size(), kLength);
  EXPECT_LT(SortedErrors(scored, decoded).back(), options_.device == Device::kCpu ? 0.01 : 0.1);
  for (int32_t i = 0; i + 1 < kLength; ++i) {
    EXPECT_EQ(std::pair(scored.tokens[i].token, scored.tokens[i].context_tokens), std::pair(job.forced[i], i + 1));
  }
}

TEST_P(ContractTest, ARequestCanFillTheWholeContextAndPool) {
  const Job job = ForcedJob(300, 21, kSmallFast, 1);
  const Outcome expected = RunJob(*Create(), job);
  options_.max_model_len = 321;
  options_.max_packed_pages = kSmallFast.PackedPages();
  options_.num_pages_override = PagesFor(320) + kSmallFast.PackedPages();
  ExpectSame(job, RunJob(*Create(), job, {.steps_in_flight = 2}), expected);
}

TEST_P(ContractTest, TheLastPagesOfAPoolPastTwoToThe31ElementsWork) {
  const Job job = ForcedJob(300, 20, kSmallFast, 1);
  const Outcome expected = RunJob(*Create(), job);
  const KvLayout one_page = LayoutOf(config_, 1);
  const auto first_page = static_cast<int32_t>((int64_t{1} << 31) / one_page.KeyOffset(one_page.NumCells(), 0) + 100);
  options_.num_pages_override = first_page + 30;
  ExpectSame(job, RunJob(*Create(), job, {.first_page = first_page}), expected);
}

INSTANTIATE_TEST_SUITE_P(, ContractTest, OnBothDevices({AttentionShapes()[2]}), TargetName);

}  // namespace
}  // namespace sfi
