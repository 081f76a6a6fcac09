// What only a mixture of experts or quantised weights can get wrong.

#include <cmath>

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

using ExpertsTest = ExecutorTest;

TEST_P(ExpertsTest, ThoseNotInUseAreNotRead) {
  // Equal logits send every token to the first experts.
  for (LayerWeights& layer : weights_.layers) {
    for (WeightTensor* part :
         {&layer.router, &layer.router_bias, &layer.linear_router, &layer.linear_router_bias, &layer.normed_router})
      Materialise(*part, 0);
  }
  const Job job = ForcedJob(40, 5, kDensePolicy, 1);
  const Outcome expected = RunJob(*Create(), job);
  const auto poison = [this](int32_t expert) {
    for (LayerWeights& layer : weights_.layers) {
      for (WeightTensor* gate : {&layer.mlps[expert].gate, &layer.mlps[expert].gate_up}) Materialise(*gate, NAN);
    }
  };
  for (int32_t expert = config_.experts.per_token; expert < config_.experts.count; ++expert) poison(expert);
  ExpectSame(job, RunJob(*Create(), job), expected);
  poison(config_.experts.per_token - 1);
  EXPECT_EQ(RunJob(*Create(), job).non_finite_steps, job.num_tokens);
}

// Batches of every size, since each has its own kernels on a GPU.
TEST_P(ExpertsTest, ABatchAgreesWithSingleRowsOnTheCpu) {
  std::vector<Job> jobs(20);
  for (int32_t i = 0; i < std::ssize(jobs); ++i) jobs[i] = ForcedJob(1 + i * i, 8 + i, kSinkAndEcho, i);
  options_.max_num_seqs = 20;
  const std::vector<Outcome> outcomes = RunJobs(*Create(), jobs, {.chunk_tokens = 150, .steps_in_flight = 2});
  options_.tensor_parallel_size = 1;
  WorkerOptions on_cpu = options_;
  on_cpu.device = Device::kCpu;
  ExpectSameAsAlone(*CreateTestExecutor(on_cpu, config_, weights_, nullptr).value(), jobs, outcomes);
}

TEST_P(ExpertsTest, ARowThatIsNotFiniteFailsAlone) {
  std::vector<Job> jobs = {ForcedJob(30, 9, kDensePolicy, 1), ForcedJob(50, 9, kDensePolicy, 2),
                           ForcedJob(41, 9, kDensePolicy, 3)};
  jobs[2].prompt[7] = kPoisonToken;
  const auto executor = Create();
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs, {.chunk_tokens = 20});
  EXPECT_EQ(outcomes[2].non_finite_steps, 9);
  ExpectSameAsAlone(*executor, std::span(jobs).first(2), outcomes);
}

INSTANTIATE_TEST_SUITE_P(
    , ExpertsTest,
    OnBothDevices(
        {{.name = "one_rank", .heads = 2, .kv_heads = 1, .head_dim = 64, .experts = 6},
         {.name = "fp8", .heads = 2, .kv_heads = 1, .head_dim = 64, .experts = 6, .weights = kFp8Blocks},
         {.name = "int4",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 64,
          .experts = 6,
          .weights = kInt4Groups,
          .like_glm = true},
         {.name = "like_glm",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 128,
          .experts = 6,
          .like_glm = true,
          .shared_widths = 2},
         {.name = "hybrid_fp8",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 256,
          .experts = 6,
          .weights = kFp8Blocks,
          .hybrid = true},
         {.name = "hybrid_two_ranks",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 256,
          .mlp_width = 256,
          .experts = 6,
          .hybrid = true,
          .shared_widths = 2,
          .ranks = 2},
         {.name = "clamped_mxfp4",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 64,
          .experts = 6,
          .weights = kMxfp4Groups,
          .like_gpt_oss = true},
         {.name = "like_gemma4", .heads = 4, .kv_heads = 1, .head_dim = 128, .experts = 6, .like_gemma4 = true},
         {.name = "like_gemma4_two_ranks",
          .heads = 4,
          .kv_heads = 1,
          .head_dim = 128,
          .experts = 6,
          .like_gemma4 = true,
          .ranks = 2},
         {.name = "clamped_two_ranks",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 64,
          .experts = 6,
          .like_gpt_oss = true,
          .ranks = 2},
         {.name = "like_glm_two_ranks",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 64,
          .mlp_width = 256,
          .experts = 6,
          .like_glm = true,
          .ranks = 2},
         {.name = "two_ranks", .heads = 2, .kv_heads = 1, .head_dim = 64, .experts = 6, .ranks = 2}}),
    TargetName);

using QuantisedWeightsTest = ExecutorTest;

TEST_P(QuantisedWeightsTest, TheyAgreeWithTheirDequantisedTwins) {
  const std::vector<Job> jobs = {ForcedJob(70, 30, kDensePolicy, 1), ForcedJob(330, 40, kSmallFast, 2)};
  const std::vector<Outcome> outcomes = RunJobs(*Create(), jobs, {.chunk_tokens = 50});
  for (LayerWeights& layer : weights_.layers) {
    MlpWeights& mlp = layer.mlps.front();
    for (WeightTensor* tensor : {&layer.value, &mlp.gate, &mlp.up, &mlp.down}) Materialise(*tensor, 1);
  }
  ExpectSameAsAlone(*Create(), jobs, outcomes);
}

// Batches of every size, since each has its own kernels on a GPU.
TEST_P(QuantisedWeightsTest, ABatchAgreesWithSingleRowsOnTheCpu) {
  std::vector<Job> jobs(20);
  for (int32_t i = 0; i < std::ssize(jobs); ++i) jobs[i] = ForcedJob(1 + i * i, 8 + i, kSinkAndEcho, i);
  options_.max_num_seqs = 20;
  const std::vector<Outcome> outcomes = RunJobs(*Create(), jobs, {.chunk_tokens = 150, .steps_in_flight = 2});
  WorkerOptions on_cpu = options_;
  on_cpu.device = Device::kCpu;
  on_cpu.tensor_parallel_size = 1;
  ExpectSameAsAlone(*CreateTestExecutor(on_cpu, config_, weights_, nullptr).value(), jobs, outcomes);
}

constexpr QuantScheme kFp8Channels{QuantFormat::kFp8, 1, kWholeAxis};
constexpr QuantScheme kFp8Tensors{QuantFormat::kFp8, kWholeAxis, kWholeAxis};
constexpr QuantScheme kInt4InActOrder{
    .format = QuantFormat::kGptq, .block_rows = 1, .block_columns = 32, .act_order = true};

INSTANTIATE_TEST_SUITE_P(
    , QuantisedWeightsTest,
    OnBothDevices(
        {{.name = "whole_blocks", .heads = 2, .kv_heads = 1, .head_dim = 64, .mlp_width = 256, .weights = kFp8Blocks},
         {.name = "part_blocks", .heads = 2, .kv_heads = 1, .head_dim = 64, .hidden_size = 144, .weights = kFp8Blocks},
         {.name = "channels", .heads = 2, .kv_heads = 1, .head_dim = 64, .mlp_width = 256, .weights = kFp8Channels},
         {.name = "int4", .heads = 2, .kv_heads = 1, .head_dim = 64, .mlp_width = 576, .weights = kInt4Groups},
         {.name = "int4_part_groups",
          .heads = 2,
          .kv_heads = 1,
          .head_dim = 64,
          .hidden_size = 144,
          .weights = kInt4Groups},
         {.name = "int4_act_order", .heads = 2, .kv_heads = 1, .head_dim = 64, .weights = kInt4InActOrder}}),
    TargetName);

using Fp8WeightsTest = ExecutorTest;

TEST_P(Fp8WeightsTest, ANanAmongThemIsNotTakenForANumber) {
  WeightTensor& down = weights_.layers[0].mlps[0].down;
  std::vector<Fp8> codes(down.size());
  ReadAsFp8(down, 0, codes);
  const std::vector<float> scales = ReadScales(down).values;
  down.type = StoredType::kFp8;
  down.data = std::as_bytes(std::span(codes)).data();
  down.scales = std::as_bytes(std::span(scales)).data();
  const Job job = ForcedJob(20, 3, kDensePolicy, 1);
  EXPECT_EQ(RunJob(*Create(), job).non_finite_steps, 0);
  codes.back() = EncodeFp8(NAN);
  EXPECT_EQ(RunJob(*Create(), job).non_finite_steps, job.num_tokens);
}

INSTANTIATE_TEST_SUITE_P(
    , Fp8WeightsTest,
    OnBothDevices(
        {{.name = "whole_blocks", .heads = 2, .kv_heads = 1, .head_dim = 64, .mlp_width = 256, .weights = kFp8Blocks},
         {.name = "part_blocks", .heads = 2, .kv_heads = 1, .head_dim = 64, .hidden_size = 144, .weights = kFp8Blocks},
         {.name = "tensors", .heads = 2, .kv_heads = 1, .head_dim = 64, .mlp_width = 256, .weights = kFp8Tensors}}),
    TargetName);

}  // namespace
}  // namespace sfi
