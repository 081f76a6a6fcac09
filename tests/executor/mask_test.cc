// Sampling under the masks of Executor::SupplyMasks.

#include <algorithm>
#include <cmath>
#include <random>

#include "kernels/cpu/sampler.h"
#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

constexpr int32_t kTokens = 12;

class MaskTest : public ExecutorTest {
 protected:
  // Its masks allow about `allowed` tokens each, and the bits past the vocabulary. Every fourth token has no mask.
  Job MaskedJob(int32_t prompt_length, const Policy& policy, SamplingParams sampling, int32_t allowed) {
    Job job = ForcedJob(prompt_length, kTokens, policy, random_());
    job.forced.clear();
    sampling.seed = random_();
    job.sampling = sampling;
    job.logit_biases = {{kPoisonToken, -100}};
    const int32_t vocab_size = config_.vocab_size;
    for (int32_t step = 0; step < kTokens && allowed > 0; ++step) {
      std::vector<uint32_t>& mask = job.masks.emplace_back(step % 4 == 3 ? 0 : MaskWords(vocab_size));
      if (mask.empty()) continue;
      const auto allow = [&mask](int32_t token) { mask[token / 32] |= 1U << (token % 32); };
      for (int32_t i = 0; i < allowed; ++i) allow(step == 1 ? vocab_size - 1 : 2 + random_() % (vocab_size - 2));
      for (int32_t token = vocab_size; token < 32 * std::ssize(mask); ++token) allow(token);
    }
    return job;
  }

 private:
  std::mt19937 random_{1};
};

TEST_P(MaskTest, AMaskComesBeforeTheFiltersAndChangesOnlyItsOwnRowsChoice) {
  std::vector<Job> jobs = {MaskedJob(20, kDensePolicy, {.temperature = 0}, 1),
                           MaskedJob(30, kDensePolicy, {.temperature = 1}, 0),
                           MaskedJob(200, kSmallFast, {.temperature = 0, .repetition_penalty = 1.5F}, 300),
                           MaskedJob(70, kDensePolicy, {.temperature = 1, .top_logprobs = 1}, 20),
                           MaskedJob(45, kDensePolicy, {.temperature = 1, .top_k = 3}, 20),
                           MaskedJob(90, kDensePolicy, {.temperature = 1, .top_p = 0.5F, .min_p = 0.2F}, 20)};
  jobs[0].logit_biases.push_back({0, 100});  // no mask allows it
  const auto executor = Create();
  for (const int32_t steps_in_flight : {1, 2}) {
    const std::vector<Outcome> outcomes =
        RunJobs(*executor, jobs, {.chunk_tokens = 32, .steps_in_flight = steps_in_flight});
    int32_t rounding_ties = 0;
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Job& job = jobs[i];
      ASSERT_EQ(outcomes[i].tokens.size(), kTokens);
      std::vector<int32_t> output;
      for (const OutputToken& token : outcomes[i].tokens) {
        const uint32_t* mask =
            job.masks.empty() || job.masks[output.size()].empty() ? nullptr : job.masks[output.size()].data();
        ASSERT_LT(token.token, config_.vocab_size);
        EXPECT_TRUE(mask == nullptr || MaskAllows(mask, token.token)) << "job " << i << ", token " << output.size();
        // The reference is the unmasked sampler, on logits that have been masked here.
        std::vector<float> logits = token.logits;
        double sum = 0;
        for (int32_t id = 0; id < config_.vocab_size; ++id) {
          sum += std::exp(logits[id]);
          if (mask != nullptr && !MaskAllows(mask, id)) logits[id] = -1e9F;
        }
        rounding_ties += token.token != SampleToken(logits, {job.sampling, job.logit_biases, {}, job.prompt, output});
        EXPECT_NEAR(token.logprob, token.logits[token.token] - std::log(sum), 1e-3);
        for (const TokenLogprob& top : token.top_logprobs)
          EXPECT_EQ(token.logits[top.token], std::ranges::max(token.logits));
        output.push_back(token.token);
      }
    }
    EXPECT_LE(rounding_ties, 1);
  }
}

INSTANTIATE_TEST_SUITE_P(
    Masks, MaskTest,
    OnBothDevices({{.name = "small", .heads = 2, .kv_heads = 1, .head_dim = 64},
                   {.name = "large", .heads = 2, .kv_heads = 1, .head_dim = 64, .vocab_size = 40009}}),
    TargetName);

}  // namespace
}  // namespace sfi
