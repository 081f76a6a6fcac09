// Sampling against a plain version in double precision, which is fed the logits that the executor returns.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <set>

#include "tests/executor/executor_test.h"

namespace sfi {
namespace {

// What float arithmetic may get wrong in a score or in a share of the probability.
constexpr double kSlack = 2e-4;

std::vector<double> Scores(const Job& job, std::span<const int32_t> output, std::span<const float> logits) {
  const SamplingParams& params = job.sampling;
  std::vector<double> scores(logits.begin(), logits.end());
  for (const LogitBias& bias : job.logit_biases) scores[bias.token] += bias.bias;
  if (std::ssize(output) < params.min_tokens) {
    for (const int32_t token : job.stop_tokens) scores[token] = -INFINITY;
  }
  std::set<int32_t> seen(job.prompt.begin(), job.prompt.end());
  seen.insert(output.begin(), output.end());
  for (const int32_t token : seen) {
    scores[token] *= scores[token] > 0 ? 1.0 / params.repetition_penalty : params.repetition_penalty;
    const auto count = static_cast<double>(std::ranges::count(output, token));
    if (count > 0) scores[token] -= params.presence_penalty + params.frequency_penalty * count;
  }
  if (params.temperature > 0) {
    for (double& score : scores) score /= params.temperature;
  }
  return scores;
}

// The lowest score that the filters keep, if each errs by `slack` towards keeping. `ranked` is in descending order.
double Cutoff(std::span<const double> ranked, const SamplingParams& params, double slack) {
  double cutoff = std::min(ranked[0] + std::log(params.min_p) - slack, ranked[0]);
  if (params.top_k > 0 && params.top_k < std::ssize(ranked)) cutoff = std::max(cutoff, ranked[params.top_k - 1]);
  if (params.top_p >= 1) return cutoff;
  std::vector<double> masses;
  for (size_t i = 0; i < ranked.size() && ranked[i] >= cutoff; ++i) {
    masses.push_back((i == 0 ? 0 : masses.back()) + std::exp(ranked[i] - ranked[0]));
  }
  const auto last = std::ranges::lower_bound(masses, std::min(params.top_p + slack, 1.0) * masses.back());
  return ranked[last - masses.begin()];
}

double Noise(uint64_t seed, size_t position, int32_t token) {
  const uint64_t bits = RandomBits(NoiseKey(seed, static_cast<int32_t>(position)), token) >> 32U;
  return -std::log(-std::log(1 - (static_cast<double>(bits) + 0.5) * 0x1p-32));
}

void ExpectSample(const Job& job, std::span<const int32_t> output, const OutputToken& token) {
  const std::vector<double> scores = Scores(job, output, token.logits);
  const double chosen = scores.at(token.sampled_token);
  if (job.sampling.temperature == 0) {
    EXPECT_GE(chosen, *std::ranges::max_element(scores) - kSlack);
    EXPECT_EQ(token.sampled_token, std::ranges::find(scores, chosen) - scores.begin()) << "ties go to the lower id";
    return;
  }
  std::vector<double> ranked = scores;
  std::ranges::sort(ranked, std::greater());
  EXPECT_GE(chosen, Cutoff(ranked, job.sampling, kSlack)) << "a filter should have dropped it";
  const double surely_kept = Cutoff(ranked, job.sampling, -kSlack);
  const size_t position = job.prompt.size() + output.size();
  double best = -INFINITY;
  for (int32_t i = 0; i < std::ssize(scores); ++i) {
    if (scores[i] >= surely_kept) best = std::max(best, scores[i] + Noise(job.sampling.seed, position, i));
  }
  EXPECT_GE(chosen + Noise(job.sampling.seed, position, token.sampled_token),
            best - kSlack * (1 + std::abs(best) / 100));
}

void ExpectLogprobs(const Job& job, const OutputToken& token) {
  const std::vector<float>& logits = token.logits;
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit);
  EXPECT_NEAR(token.logprob, logits.at(token.token) - std::log(sum), kSlack);

  std::vector<int32_t> ranked(logits.size());
  std::iota(ranked.begin(), ranked.end(), 0);
  std::ranges::partial_sort(ranked, ranked.begin() + job.sampling.top_logprobs, {},
                            [&](int32_t id) { return std::pair(-logits[id], id); });
  ASSERT_EQ(std::ssize(token.top_logprobs), job.sampling.top_logprobs);
  for (int32_t i = 0; i < job.sampling.top_logprobs; ++i) {
    EXPECT_EQ(token.top_logprobs[i].token, ranked[i]);
    EXPECT_NEAR(token.top_logprobs[i].logprob, logits[ranked[i]] - std::log(sum), kSlack);
  }
}

class SamplingTest : public ExecutorTest {
 protected:
  // Fewer steps where the reference is slow.
  int32_t NumTokens() const { return config_.vocab_size > 10000 ? 5 : 40; }

  Job JobWith(const SamplingParams& params) {
    Job job = ForcedJob(23, NumTokens(), kDensePolicy, ++jobs_made_);
    job.forced.clear();
    job.sampling = params;
    job.sampling.seed = 0xFEDC'BA98'0000'0000 + jobs_made_;
    job.logit_biases = {{kPoisonToken, -100}};
    return job;
  }

  // Lifts three tokens far above the rest, so that they repeat and penalties decide. The first is in the prompt.
  Job RepeatingJobWith(const SamplingParams& params) {
    Job job = JobWith(params);
    for (const int32_t token : {job.prompt[3], 0, config_.vocab_size - 1}) job.logit_biases.push_back({token, 14});
    return job;
  }

  // Runs the jobs in one batch, and checks every token.
  std::vector<Outcome> Check(const std::vector<Job>& jobs) {
    std::vector<Outcome> outcomes = RunJobs(*Create(), jobs, {.steps_in_flight = 2});
    for (size_t i = 0; i < jobs.size(); ++i) {
      const Job& job = jobs[i];
      EXPECT_EQ(std::ssize(outcomes[i].tokens), job.num_tokens);
      std::vector<int32_t> output = job.earlier_output;
      for (size_t step = 0; step < outcomes[i].tokens.size() && !HasFailure(); ++step) {
        SCOPED_TRACE("job " + std::to_string(i) + ", step " + std::to_string(step));
        const OutputToken& token = outcomes[i].tokens[step];
        EXPECT_EQ(token.token, step < job.forced.size() ? job.forced[step] : token.sampled_token);
        ExpectSample(job, output, token);
        ExpectLogprobs(job, token);
        output.push_back(token.token);
      }
    }
    return outcomes;
  }

 private:
  uint32_t jobs_made_ = 0;
};

TEST_P(SamplingTest, TemperatureAndLogprobs) {
  Check({JobWith({.temperature = 0, .top_logprobs = kMaxTopLogprobs}), JobWith({.top_logprobs = 1}),
         JobWith({.temperature = 0.3F, .top_logprobs = 5}), JobWith({.temperature = 2}),
         JobWith({.temperature = 1e-4F}), JobWith({.temperature = 0, .top_k = 3, .top_p = 0.5F})});
}

TEST_P(SamplingTest, TopK) {
  Check({JobWith({.top_k = 1}), JobWith({.temperature = 2, .top_k = 3}), JobWith({.temperature = 2, .top_k = 20}),
         JobWith({.temperature = 4, .top_k = 700}), JobWith({.top_k = config_.vocab_size}),
         JobWith({.top_k = INT32_MAX})});
}

TEST_P(SamplingTest, TopP) {
  Check({JobWith({.top_p = 1e-6F}), JobWith({.top_p = 0.1F}), JobWith({.top_p = 0.5F}),
         JobWith({.temperature = 0.6F, .top_p = 0.95F}), JobWith({.temperature = 4, .top_p = 0.6F})});
}

TEST_P(SamplingTest, MinP) {
  Check({JobWith({.min_p = 1}), JobWith({.min_p = 0.2F}), JobWith({.temperature = 2, .min_p = 0.1F})});
}

TEST_P(SamplingTest, FiltersApplyInOrder) {
  Check({JobWith({.temperature = 2, .top_k = 10, .top_p = 0.5F}),
         JobWith({.temperature = 2, .top_p = 0.5F, .min_p = 0.1F}),
         JobWith({.temperature = 1.5F, .top_k = 20, .top_p = 0.8F, .min_p = 0.3F})});
}

TEST_P(SamplingTest, Penalties) {
  // There are more jobs than slots, so counts left in a slot would show.
  Check({RepeatingJobWith({.temperature = 0, .repetition_penalty = 1.8F}),
         RepeatingJobWith({.temperature = 0, .presence_penalty = 6}),
         RepeatingJobWith({.temperature = 0, .frequency_penalty = 2}), JobWith({.repetition_penalty = 0.3F}),
         JobWith({.presence_penalty = -2, .frequency_penalty = -2}),
         RepeatingJobWith({.top_k = 30,
                           .repetition_penalty = 1.3F,
                           .presence_penalty = 1,
                           .frequency_penalty = 0.7F,
                           .top_logprobs = 4}),
         RepeatingJobWith({})});
}

TEST_P(SamplingTest, AsManyBiasesAsAllowed) {
  Job job = JobWith({.top_logprobs = 3});
  for (int32_t i = 1; i < std::min(kMaxLogitBiases, config_.vocab_size - 2); ++i) {
    job.logit_biases.push_back({config_.vocab_size - i, static_cast<float>(i % 23) - 11});
  }
  Check({job, JobWith({})});
}

TEST_P(SamplingTest, StopTokensAreBannedUntilMinTokens) {
  Job job = JobWith({.min_tokens = 3});
  const int32_t stop = config_.vocab_size - 1;
  for (int32_t i = kMaxStopTokens - 1; i >= 0; --i) job.stop_tokens.push_back(stop - i);
  job.logit_biases.push_back({stop, 100});
  Job resumed = job;
  resumed.earlier_output = {7, 8};
  const std::vector<Outcome> outcomes = Check({job, resumed});
  EXPECT_NE(outcomes[0].tokens.at(2).token, stop);
  EXPECT_EQ(outcomes[0].tokens.at(3).token, stop);
  EXPECT_NE(outcomes[1].tokens.at(0).token, stop);
  EXPECT_EQ(outcomes[1].tokens.at(1).token, stop);
}

TEST_P(SamplingTest, ForcedAndEarlierTokensCountAsOutputOnlyOnceTheyAreReached) {
  Job forced = RepeatingJobWith({.temperature = 0, .presence_penalty = 20, .top_logprobs = 2});
  forced.forced = {9, 0, config_.vocab_size - 1};
  Job resumed = RepeatingJobWith({.frequency_penalty = 3});
  resumed.earlier_output = {0, 0, 0, resumed.prompt[3], config_.vocab_size - 1};
  resumed.forced = {0, 12};
  Check({forced, resumed});
}

TEST_P(SamplingTest, SeedsDrawFromTheSoftmax) {
  options_.max_num_seqs = 32;
  Job job = JobWith({});
  job.prompt.resize(1);
  job.num_tokens = 1;
  job.logit_biases = {{10, 40}, {20, 40}, {30, 40}};
  const auto executor = Create();
  // Biases that cancel the logits leave shares of 1/7, 2/7 and 4/7.
  const std::vector<float> logits = RunJob(*executor, job).tokens.at(0).logits;
  for (int i = 0; i < 3; ++i) {
    job.logit_biases[i].bias += std::log(std::exp2(static_cast<float>(i))) - logits[job.logit_biases[i].token];
  }
  job.return_logits = false;
  std::vector<Job> jobs(config_.vocab_size > 10000 ? 210 : 1400, job);
  for (size_t i = 0; i < jobs.size(); ++i) jobs[i].sampling.seed = i;
  const std::vector<Outcome> outcomes = RunJobs(*executor, jobs);
  for (int i = 0; i < 3; ++i) {
    const double expected = static_cast<double>(jobs.size()) * std::exp2(i) / 7;
    const auto drawn = std::ranges::count(outcomes, job.logit_biases[i].token,
                                          [](const Outcome& outcome) { return outcome.tokens.at(0).token; });
    EXPECT_NEAR(drawn, expected, 4 * std::sqrt(expected));
  }
}

INSTANTIATE_TEST_SUITE_P(
    , SamplingTest,
    OnBothDevices({
        {.name = "vocab1009", .heads = 2, .kv_heads = 1, .head_dim = 64},
        {.name = "tied_pairs", .heads = 2, .kv_heads = 1, .head_dim = 64, .twin_logits = true},
        {.name = "vocab151936", .heads = 1, .kv_heads = 1, .head_dim = 64, .hidden_size = 64, .vocab_size = 151936},
    }),
    TargetName);

}  // namespace
}  // namespace sfi
