// Sparse prefill through whole executors.

#include "kernels/common/sparse_prefill.h"

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

Job SkimmedJob(int32_t length, float share, Policy decode = kDensePolicy, uint32_t seed = 1) {
  decode.prefill_share = share;
  decode.prefill_floor = 0;
  decode.prefill_tail = kPromptQueries;
  return ForcedJob(length, 9, decode, seed);
}

Job WithDensePrefill(Job job) {
  job.policy = job.policy.WithDensePrefill();
  return job;
}

class SkimmingTest : public ExecutorTest {
 protected:
  // Rounding may swap a few pages, which must matter far less than all those that the budget leaves out.
  static void ExpectAlike(const Outcome& actual, const Outcome& expected, const Outcome& dense) {
    EXPECT_LT(MedianError(actual, expected), MedianError(dense, expected) / 2);
  }
};

// Chunks end inside blocks and share their steps, so dense and sparse runs alternate.
TEST_P(SkimmingTest, ABudgetThatCoversTheContextEqualsDense) {
  const auto executor = Create();
  const std::vector<Job> jobs = {SkimmedJob(790, 0.999F), ForcedJob(330, 9, kDensePolicy, 2),
                                 SkimmedJob(660, 0.999F, kDensePolicy, 3)};
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.chunk_tokens = 340, .steps_in_flight = 2});
  for (size_t i = 0; i < jobs.size(); ++i)
    ExpectSame(jobs[i], outcomes[i], RunJob(*executor, WithDensePrefill(jobs[i])));
}

TEST_P(SkimmingTest, ASmallBudgetIsNotDenseAndDependsOnNeitherChunksNorRanksNorDevice) {
  const auto executor = Create();
  const Job job = SkimmedJob(1170, 0.4F);
  const Outcome dense = RunJob(*executor, WithDensePrefill(job));
  const Outcome sparse = RunJob(*executor, job, {.chunk_tokens = 512});
  EXPECT_GT(MedianError(sparse, dense), 0.1);
  ExpectAlike(RunJob(*executor, job, {.chunk_tokens = kQueryBlockTokens, .seed = 2}), sparse, dense);
  if (options_.device == Device::kCpu && options_.tensor_parallel_size == 1) return;
  options_.device = Device::kCpu;
  options_.tensor_parallel_size = 1;
  ExpectAlike(RunJob(*Create(), job, {.chunk_tokens = 512}), sparse, dense);
}

TEST_P(SkimmingTest, OutputFromBeforeAPreemptionIsComputedDenselyAgain) {
  const auto executor = Create();
  Job job = SkimmedJob(300, 0);
  job.earlier_output = ForcedJob(400, 1, kDensePolicy, 2).prompt;
  ExpectSame(job, RunJob(*executor, job), RunJob(*executor, WithDensePrefill(job)));
}

TEST_P(SkimmingTest, DraftsAreVerifiedAgainstTheSameKv) {
  const auto executor = Create();
  Policy exact = kSmallFast;
  exact.max_drafts = kMaxDrafts;
  const Job job = SkimmedJob(660, 0);
  const Schedule schedule{.chunk_tokens = 512};
  ExpectAlike(RunJob(*executor, SkimmedJob(660, 0, exact), schedule), RunJob(*executor, job, schedule),
              RunJob(*executor, WithDensePrefill(job)));
}

INSTANTIATE_TEST_SUITE_P(
    , SkimmingTest,
    OnBothDevices({{.name = "two_ranks_dim128", .heads = 8, .kv_heads = 2, .head_dim = 128, .ranks = 2},
                   {.name = "sinks_dim64", .heads = 4, .kv_heads = 2, .head_dim = 64, .like_gpt_oss = true},
                   {.name = "hybrid_dim256", .heads = 2, .kv_heads = 1, .head_dim = 256, .hybrid = true},
                   {.name = "fp8_dim128", .heads = 4, .kv_heads = 2, .head_dim = 128, .kv_type = KvType::kFp8}}),
    TargetName);

}  // namespace
}  // namespace sfi
