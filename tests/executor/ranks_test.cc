// Several ranks against one.

#include <algorithm>
#include <cmath>

#include "tests/executor/executor_test.h"

#ifdef SFI_WITH_CUDA
#include "worker/cuda/cuda_executor.h"
#include "worker/cuda/nccl_links.h"
#endif

namespace sfi {
namespace {

std::vector<Job> JobsOfEveryKind(int32_t vocab_size) {
  Policy exact = kSmallFast;
  exact.max_drafts = kMaxDrafts;
  Policy exclusive = kSmallPaper;
  exclusive.exclusivity = 5;  // enough that a rank which ignored the others' heads would err by more than rounding
  std::vector<Job> jobs = {ForcedJob(70, 30, kDensePolicy, 1), ForcedJob(330, 70, kSmallFast, 2),
                           ForcedJob(310, 70, exclusive, 3),   ForcedJob(290, 40, exact, 4),
                           ForcedJob(210, 30, kSmallFast, 5),  ForcedJob(300, 30, kSummarising, 6)};
  jobs[3].sampling.forced_acceptance = 0.8F;
  jobs[3].selection_sizes = {90, -1, 140};
  jobs[4].sampling = {.temperature = 1, .seed = 5};
  for (int32_t step = 0; step < jobs[4].num_tokens; ++step) {
    jobs[4].masks.emplace_back(MaskWords(vocab_size), 1U << (step % 16));
  }
  return jobs;
}

using RanksTest = ExecutorTest;

TEST_P(RanksTest, TwoFourAndEightEqualOne) {
  const std::vector<Job> jobs = JobsOfEveryKind(config_.vocab_size);
  const Schedule schedule{.chunk_tokens = 100, .steps_in_flight = 2};
  options_.tensor_parallel_size = 1;
  const std::vector<Outcome> expected = RunJobs(*Create(), jobs, schedule);
  for (const int32_t ranks : {2, 4, 8}) {
    SCOPED_TRACE(std::to_string(ranks) + " ranks");
    options_.tensor_parallel_size = ranks;
    const std::vector<Outcome> actual = RunJobs(*Create(), jobs, schedule);
    std::vector<float> coverage_errors;
    int32_t other_choices = 0;
    for (size_t i = 0; i < jobs.size(); ++i) {
      ASSERT_NO_FATAL_FAILURE(ExpectSame(jobs[i], actual[i], expected[i]));
      for (int32_t step = 0; step < jobs[i].num_tokens; ++step) {
        const OutputToken& ours = actual[i].tokens[step];
        const OutputToken& theirs = expected[i].tokens[step];
        EXPECT_TRUE(jobs[i].masks.empty() || MaskAllows(jobs[i].masks[step].data(), ours.sampled_token));
        other_choices += ours.sampled_token != theirs.sampled_token;
        ASSERT_EQ(ours.coverage.has_value(), theirs.coverage.has_value());
        if (ours.coverage) coverage_errors.push_back(std::abs(*ours.coverage - theirs.coverage.value_or(0)));
      }
    }
    // Sums in another order can tip a near-tie among the 270 choices, and a swapped pick changes one coverage.
    const bool floats = options_.device == Device::kCpu;
    EXPECT_LE(other_choices, floats ? 8 : 48);
    ASSERT_GT(coverage_errors.size(), 20U);
    std::ranges::sort(coverage_errors);
    EXPECT_LE(coverage_errors[coverage_errors.size() / 2], floats ? 2e-4 : 0.015);
  }
}

TEST_P(RanksTest, APrefixThatWentThroughTheHostGivesTheSameLogits) {
  constexpr int32_t kPages = 18;
  options_.kv_offloading_gib = 0.1;
  const auto executor = Create();
  Job job = ForcedJob(kPages * kPageTokens + 20, 10, kSmallFast, 1);
  job.snapshot_at = kPages * kPageTokens;
  const std::vector<int32_t> pages = RunJob(*executor, job, {.first_page = 400}).context_pages;
  job.cached_pages = {pages.begin(), pages.begin() + kPages};
  const Outcome resident = RunJob(*executor, job);
  Schedule moved;
  for (int32_t i = 0; i < kPages; ++i) {
    moved.transfers.push_back({{Store::kDevicePages, pages[i]}, {Store::kHostPages, i}});
    moved.transfers.push_back({{Store::kHostPages, i}, {Store::kDevicePages, i}});
    job.cached_pages[i] = i;
  }
  EXPECT_EQ(SortedErrors(RunJob(*executor, job, moved), resident).back(), 0);
}

// With 2 KV heads, 4 and 8 ranks replicate them. No count of ranks divides the vocabulary.
INSTANTIATE_TEST_SUITE_P(
    , RanksTest,
    OnBothDevices({{.name = "kv8_biases", .heads = 8, .kv_heads = 8, .head_dim = 64, .qkv_bias = true, .ranks = 8},
                   {.name = "kv2_tied", .heads = 8, .kv_heads = 2, .head_dim = 64, .tied = true, .ranks = 8},
                   {.name = "kv2_windows", .heads = 8, .kv_heads = 2, .head_dim = 64, .like_gemma = true, .ranks = 8},
                   {.name = "kv2_gemma4_experts",
                    .heads = 8,
                    .kv_heads = 2,
                    .head_dim = 128,
                    .experts = 6,
                    .like_gemma4 = true,
                    .ranks = 8},
                   {.name = "kv4_fp8",
                    .heads = 8,
                    .kv_heads = 4,
                    .head_dim = 64,
                    .mlp_width = 1024,
                    .weights = kFp8Blocks,
                    .ranks = 8},
                   {.name = "kv4_experts_fp8",
                    .heads = 8,
                    .kv_heads = 4,
                    .head_dim = 64,
                    .qk_norm = true,
                    .experts = 6,
                    .weights = kFp8Blocks,
                    .ranks = 8}}),
    TargetName);

#ifdef SFI_WITH_CUDA
using NcclTest = ExecutorTest;

// NCCL refuses two ranks on one GPU, but one rank makes the same calls, in graphs and outside them.
TEST_P(NcclTest, OneLinkedRankEqualsAnUnlinkedOne) {
  if (const absl::Status nccl = cuda::NcclAvailable(); !nccl.ok()) GTEST_SKIP() << nccl.message();
  const std::vector<Job> jobs = JobsOfEveryKind(config_.vocab_size);
  const auto linked = CreateCudaRanks(options_, config_, weights_, {}, std::vector{0}, cuda::LinkWithNccl);
  ASSERT_TRUE(linked.ok()) << linked.status();
  ExpectSameAsAlone(*Create(), jobs, RunJobs(**linked, jobs, {.chunk_tokens = 100, .steps_in_flight = 2}));
}

INSTANTIATE_TEST_SUITE_P(, NcclTest,
                         testing::Combine(testing::Values(Device::kCuda),
                                          testing::Values(ModelShape{
                                              .name = "plain", .heads = 4, .kv_heads = 2, .head_dim = 64})),
                         TargetName);
#endif

}  // namespace
}  // namespace sfi
