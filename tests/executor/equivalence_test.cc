// Ways of computing the same thing must agree. tests/parity shows that the thing is right.

#include <algorithm>

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

class EquivalenceTest : public ExecutorTest {};

// Every policy, at lengths on and around page edges. Some stay dense, and some start to select while they decode.
std::vector<Job> MixedJobs(int32_t count, int32_t num_tokens) {
  const std::vector<Policy> policies = {kSmallFast, kDensePolicy, kSinkAndEcho, kSmallPaper, kSummarising};
  const std::vector<int32_t> lengths = {397, 54, 97, 256, 183, 1, 300, 129, 209, 16, 15};
  std::vector<Job> jobs;
  jobs.reserve(count);
  for (int32_t i = 0; i < count; ++i) {
    jobs.push_back(ForcedJob(lengths[i % lengths.size()], num_tokens + i % 5, policies[i % policies.size()], i));
  }
  return jobs;
}

TEST_P(EquivalenceTest, OneWrongPageShowsInTheLogits) {
  const auto executor = Create();
  const Job job = ForcedJob(160, 16, kDensePolicy, 1);
  Job other = job;
  std::ranges::copy(ForcedJob(kPageTokens, 1, kDensePolicy, 2).prompt, other.prompt.begin() + 3 * kPageTokens);
  EXPECT_GT(MedianError(RunJob(*executor, other), RunJob(*executor, job)), 0.2);
}

TEST_P(EquivalenceTest, SparseDiffersFromDense) {
  const auto executor = Create();
  const Outcome dense = RunJob(*executor, ForcedJob(500, 16, kDensePolicy, 1));
  for (const Policy& policy : {kSmallFast, kSmallPaper, kSinkAndEcho}) {
    EXPECT_GT(MedianError(RunJob(*executor, ForcedJob(500, 16, policy, 1)), dense), 0.3);
  }
}

TEST_P(EquivalenceTest, DecodeEqualsPrefill) {
  const auto executor = Create();
  const Job job = ForcedJob(1, 131, kDensePolicy, 1);
  const Outcome decoded = RunJob(*executor, job);
  for (const int32_t length : {2, 15, 16, 17, 54, 64, 65, 97, 128, 131}) {
    Job prefill{.prompt = job.prompt, .forced = {job.forced[length - 1]}};
    prefill.prompt.insert(prefill.prompt.end(), job.forced.begin(), job.forced.begin() + length - 1);
    Outcome expected{.tokens = {decoded.tokens[length - 1]}};
    expected.tokens.front().kind = StepKind::kPrefill;
    ExpectSame(prefill, RunJob(*executor, prefill, {.seed = 1}), expected);
  }
}

TEST_P(EquivalenceTest, DecodeEqualsPrefillInALongContext) {
  const auto executor = Create();
  const Job job = ForcedJob(2047, 3, kDensePolicy, 1);
  Outcome expected{.tokens = {RunJob(*executor, job).tokens.back()}};
  expected.tokens.front().kind = StepKind::kPrefill;
  const Job resumed{.prompt = job.prompt, .earlier_output = {job.forced[0], job.forced[1]}, .forced = {job.forced[2]}};
  ExpectSame(resumed, RunJob(*executor, resumed, {.seed = 1}), expected);
}

TEST_P(EquivalenceTest, ABudgetPastTheContextEqualsDense) {
  const auto executor = Create();
  const Job job = ForcedJob(150, 40, kSmallFast, 1);
  ExpectSame(job, RunJob(*executor, job), RunJob(*executor, ForcedJob(150, 40, kDensePolicy, 1)));
}

TEST_P(EquivalenceTest, FastStepsOverEveryCandidateEqualDense) {
  const auto executor = Create();
  for (const int32_t window_start : {96, 1104}) {
    const Policy policy{
        .selected = window_start - 4, .recent = 32, .echo_pages = 0, .min_gap = kNever, .max_gap = kNever};
    const Job dense = ForcedJob(window_start + 32 + 7, 30, kDensePolicy, 1);
    Job covering = dense;
    covering.policy = policy;
    Outcome expected = RunJob(*executor, dense);
    for (OutputToken& token : std::span(expected.tokens).subspan(1)) token.kind = StepKind::kFast;
    ExpectSame(dense, RunJob(*executor, covering, {.seed = 1}), expected);
  }
}

TEST_P(EquivalenceTest, ChunkedEqualsUnchunked) {
  const auto executor = Create();
  for (const Policy& policy : {kDensePolicy, kSmallFast, kSinkAndEcho}) {
    const Job job = ForcedJob(261, 14, policy, 1);
    const Outcome whole = RunJob(*executor, job);
    for (const int32_t chunk : {7, 16, 54, 130, 260}) {
      SCOPED_TRACE(chunk);
      ExpectSame(job, RunJob(*executor, job, {.chunk_tokens = chunk, .seed = 1}), whole);
    }
  }
  const Job job = ForcedJob(35, 2, kDensePolicy, 2);
  ExpectSame(job, RunJob(*executor, job, {.chunk_tokens = 1}), RunJob(*executor, job));
}

TEST_P(EquivalenceTest, SharedPrefixPagesEqualAColdRun) {
  const auto executor = Create();
  Job first = ForcedJob(305, 20, kSmallFast, 1);
  first.snapshot_at = 288;
  const std::vector<int32_t> pages = RunJob(*executor, first).context_pages;
  std::vector<Job> cold = {ForcedJob(304, 20, kSmallFast, 2), ForcedJob(333, 20, kSmallPaper, 3),
                           ForcedJob(289, 20, kDensePolicy, 4), ForcedJob(310, 20, kSinkAndEcho, 5)};
  for (Job& job : cold) std::copy_n(first.prompt.begin(), 288, job.prompt.begin());
  std::vector<Job> warm = cold;
  for (Job& job : warm) job.cached_pages = {pages.begin(), pages.begin() + 288 / kPageTokens};
  ExpectSameAsAlone(*executor, cold, RunJobs(*executor, warm));
}

TEST_P(EquivalenceTest, BatchedEqualsAlone) {
  options_.max_num_seqs = 23;
  const auto executor = Create();
  // The rows finish one after another, so every smaller batch runs too.
  std::vector<Job> jobs = MixedJobs(23, 24);
  std::vector<Outcome> alone;
  alone.reserve(jobs.size());
  for (const Job& job : jobs) alone.push_back(RunJob(*executor, job));
  for (const size_t rows : {1, 5, 12, 23}) {
    SCOPED_TRACE(rows);
    const std::vector<Outcome> batched = RunJobs(*executor, std::span(jobs).first(rows), {.seed = 1});
    for (size_t i = 0; i < rows; ++i) ExpectSame(jobs[i], batched[i], alone[i]);
  }
}

TEST_P(EquivalenceTest, SizesThatDifferByLayerAreEachRequestsOwn) {
  const Job even = ForcedJob(397, 30, kSmallFast, 1);
  const Outcome without_layer_budgets = RunJob(*Create(), even);
  options_.layer_budgets = true;
  options_.max_num_seqs = 3;
  const auto executor = Create();
  const std::vector<Job> jobs = {even, ForcedJob(397, 30, kSmallPyramid, 1), ForcedJob(500, 40, kSmallAdaptive, 2),
                                 ForcedJob(185, 30, kSmallAdaptive, 3), ForcedJob(54, 9, kDensePolicy, 4)};
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.steps_in_flight = 2});
  ExpectSameAsAlone(*executor, jobs, outcomes);
  ExpectSame(even, outcomes[0], without_layer_budgets);
  EXPECT_GT(MedianError(outcomes[1], outcomes[0]), 0.1);
}

TEST_P(EquivalenceTest, ReusedSlotsAndChunksAmongDecodeRowsChangeNothing) {
  options_.max_num_seqs = 3;
  options_.max_num_batched_tokens = 50;
  const auto executor = Create();
  const std::vector<Job> jobs = MixedJobs(10, 20);
  ExpectSameAsAlone(*executor, jobs, RunJobs(*executor, jobs, {.chunk_tokens = 37}));
}

// What an executor sizes for one context must serve a step whose chunks attend to several.
TEST_P(EquivalenceTest, ChunksWhoseContextsAddUpToMoreThanTheLongestEqualAlone) {
  options_.max_model_len = 320;
  const auto executor = Create();
  const std::vector<Job> jobs = {ForcedJob(310, 10, kSmallFast, 1), ForcedJob(289, 10, kDensePolicy, 2),
                                 ForcedJob(97, 10, kSinkAndEcho, 3), ForcedJob(304, 10, kSmallPaper, 4)};
  for (const int32_t chunk : {70, 320}) {
    SCOPED_TRACE(chunk);
    ExpectSameAsAlone(*executor, jobs, RunJobs(*executor, jobs, {.chunk_tokens = chunk, .steps_in_flight = 2}));
  }
}

TEST_P(EquivalenceTest, TwoStepsInFlightEqualOne) {
  const auto executor = Create();
  const std::vector<Job> jobs = MixedJobs(7, 30);
  ExpectSameAsAlone(*executor, jobs, RunJobs(*executor, jobs, {.chunk_tokens = 100, .steps_in_flight = 2}));
}

TEST_P(EquivalenceTest, OverlapGraphsAndThreadsChangeNothing) {
  const std::vector<Job> jobs = MixedJobs(5, 30);
  const auto run = [&](bool overlap, bool graphs, int32_t threads) {
    options_.overlap_selection = overlap;
    options_.cuda_graphs = graphs;
    options_.cpu_threads = threads;
    return RunJobs(*Create(), jobs, {.steps_in_flight = 2});
  };
  const std::vector<Outcome> plain = run(false, false, 1);
  for (const std::vector<Outcome>& outcomes : {run(true, false, 2), run(false, true, 3), run(true, true, 8)}) {
    for (size_t i = 0; i < jobs.size(); ++i) ExpectSame(jobs[i], outcomes[i], plain[i]);
  }
}

TEST_P(EquivalenceTest, AgreesWithAnotherCpuExecutor) {
  const std::vector<Job> jobs = MixedJobs(8, 30);
  const std::vector<Outcome> outcomes = RunJobs(*Create(), jobs);
  WorkerOptions on_cpu = options_;
  on_cpu.device = Device::kCpu;
  ExpectSameAsAlone(*CreateTestExecutor(on_cpu, config_, weights_, nullptr).value(), jobs, outcomes);
}

TEST_P(EquivalenceTest, AnFp8PoolStaysCloseToBf16) {
  const std::vector<Job> jobs = MixedJobs(4, 20);
  options_.kv_type = KvType::kBf16;
  const std::vector<Outcome> exact = RunJobs(*Create(), jobs);
  options_.kv_type = KvType::kFp8;
  const auto executor = Create();
  EXPECT_EQ(executor->limits().page_bytes,
            (KvLayout{2, 1, config_.num_kv_heads, config_.head_dim}.PageBytes(KvType::kFp8)));
  const std::vector<Outcome> rounded = RunJobs(*executor, jobs, {.chunk_tokens = 150, .seed = 1});
  for (size_t i = 0; i < jobs.size(); ++i) {
    // An e4m3 number is within 1/16 of its value. That also swaps picks.
    const double error = MedianError(rounded[i], exact[i]);
    EXPECT_GT(error, 0.01) << "job " << i;
    EXPECT_LT(error, jobs[i].policy.sparse && jobs[i].policy.selected > 0 ? 0.3 : 0.125) << "job " << i;
  }
}

TEST_P(EquivalenceTest, ANonFiniteRowHarmsNeitherItsNeighboursNorTheNextUsersOfItsPages) {
  const auto executor = Create();
  const std::vector<Job> healthy = MixedJobs(8, 20);
  std::vector<Job> jobs = {ForcedJob(400, 20, kSmallFast, 20), ForcedJob(300, 30, kSmallPaper, 21),
                           ForcedJob(200, 20, kDensePolicy, 22)};
  jobs[0].prompt[0] = kPoisonToken;  // all its pages hold NaN, the packed ones too
  jobs[1].forced[4] = kPoisonToken;
  jobs[2].prompt[0] = kPoisonToken;
  jobs[2].forced.clear();
  jobs[2].sampling = {.top_k = 5, .top_p = 0.9F, .repetition_penalty = 1.2F, .top_logprobs = 3};
  jobs.insert(jobs.end(), healthy.begin(), healthy.end());

  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.steps_in_flight = 2});
  EXPECT_EQ(outcomes[0].non_finite_steps, 20);
  EXPECT_EQ(outcomes[1].tokens.size(), 5);
  EXPECT_EQ(outcomes[2].non_finite_steps, 20);
  ExpectSameAsAlone(*Create(), healthy, std::span(outcomes).subspan(3));
}

TEST_P(EquivalenceTest, StaleNaNInEveryPageChangesNothing) {
  options_.num_pages_override = 64;
  options_.max_packed_pages = 7;
  const auto executor = Create();
  Job poisoned = ForcedJob(16 * kPageTokens - 1, 2, kDensePolicy, 1);
  poisoned.prompt[0] = kPoisonToken;
  for (const Outcome& outcome : RunJobs(*executor, std::vector<Job>(4, poisoned))) {
    ASSERT_EQ(outcome.non_finite_steps, 2);
  }
  const std::vector<Job> jobs = MixedJobs(4, 14);
  ExpectSameAsAlone(*Create(), jobs, RunJobs(*executor, jobs, {.chunk_tokens = 45, .max_rows = 2, .seed = 1}));
}

INSTANTIATE_TEST_SUITE_P(, EquivalenceTest, OnBothDevices(AttentionShapes()), TargetName);
INSTANTIATE_TEST_SUITE_P(Fp8, EquivalenceTest, OnBothDevices(Fp8Shapes()), TargetName);

}  // namespace
}  // namespace sfi
