// A GPU selects for as many layers at once as its scratch holds. That scratch grows with max_num_seqs, so the same jobs
// can be run with batches of every size.

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

class LayerBatchTest : public ExecutorTest {
 protected:
  // The jobs must be about `max_model_len` long.
  void ExpectBatchingChangesNothing(const std::vector<Job>& jobs) {
    options_.layer_budgets = jobs.front().policy.DiffersByLayer();
    const auto run = [&](int32_t batched_layers) {
      options_.max_num_seqs = batched_layers * static_cast<int32_t>(jobs.size());
      return RunJobs(*Create(), jobs);
    };
    const std::vector<Outcome> one_by_one = run(1);
    for (const int32_t batched_layers : {2, 3, 4}) {
      SCOPED_TRACE(batched_layers);
      const std::vector<Outcome> batched = run(batched_layers);
      for (size_t i = 0; i < jobs.size(); ++i) ExpectEqual(batched[i], one_by_one[i]);
    }
  }

 private:
  static void ExpectEqual(const Outcome& actual, const Outcome& expected) {
    ASSERT_EQ(actual.tokens.size(), expected.tokens.size());
    int32_t replaced = 0;
    for (size_t step = 0; step < actual.tokens.size(); ++step) {
      ASSERT_TRUE(actual.tokens[step].logits == expected.tokens[step].logits) << "step " << step;
      ASSERT_EQ(actual.tokens[step].coverage, expected.tokens[step].coverage) << "step " << step;
      replaced += expected.tokens[step].coverage.has_value() ? 1 : 0;
    }
    EXPECT_GE(replaced, 2);
  }
};

// The context has two of the Selector's chunks.
TEST_P(LayerBatchTest, OfOneRow) {
  options_.max_model_len = 2400;
  Policy exact = kSmallFast;
  exact.max_drafts = kMaxDrafts;
  for (const Policy& policy : {kSmallFast, kSmallPaper, kSmallAdaptive, exact}) {
    ExpectBatchingChangesNothing({ForcedJob(2300, 30, policy, 1)});
  }
}

TEST_P(LayerBatchTest, OfRowsThatSelectTogether) {
  options_.max_model_len = 448;
  std::vector<Job> jobs = {ForcedJob(397, 30, kSmallAdaptive, 1), ForcedJob(350, 30, kSmallPaper, 2)};
  for (Job& job : jobs) job.policy.min_gap = job.policy.max_gap = 6;
  ExpectBatchingChangesNothing(jobs);
}

INSTANTIATE_TEST_SUITE_P(
    , LayerBatchTest,
    testing::Combine(
        testing::Values(Device::kCuda),
        testing::Values(ModelShape{.name = "seven_layers", .heads = 8, .kv_heads = 2, .head_dim = 128, .layers = 7},
                        ModelShape{.name = "fp8_six_layers",
                                   .heads = 3,
                                   .kv_heads = 1,
                                   .head_dim = 64,
                                   .kv_type = KvType::kFp8,
                                   .layers = 6})),
    TargetName);

}  // namespace
}  // namespace sfi
