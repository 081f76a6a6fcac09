#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/generation.h"

// What is measured of one case, and how cases add up.
namespace sfi::eval {

inline constexpr int32_t kQuarters = 4;

// One policy on one case. Agreement and KL are of the teacher-forced run, if there is one. The reads are of its decode
// steps, or else of the free run's.
struct Outcome {
  std::array<int32_t, kQuarters> steps{};   // in each quarter of the output
  std::array<int32_t, kQuarters> agreed{};  // of those, the ones whose likeliest token is dense's
  int32_t slow_steps = 0;
  int32_t fast_steps = 0;
  int32_t drafts = 0;
  double kl = 0;  // summed
  int64_t tokens_read = 0;
  int64_t fast_tokens_read = 0;
  int64_t context_tokens = 0;
  bool same_output = true;            // it chose dense's token every time, so running free it gives dense's output
  std::optional<std::string> output;  // running free; unknown if it differs and there are no answers to look for
  std::vector<bool> right;            // for each answer

  int32_t total_steps() const;
  int32_t total_agreed() const;
};

struct CaseResult {
  std::string task;
  std::string name;
  std::string target;  // may be empty
  int32_t prompt_tokens = 0;
  int32_t max_tokens = 0;
  std::vector<std::string> answers;
  std::vector<Outcome> outcomes;  // for each row of the report; dense's is the first
};

// With a 95% interval, if there are two cases or more.
struct Estimate {
  double value = 0;
  std::optional<std::array<double, 2>> interval;
};

struct Count {
  int32_t part = 0;
  int32_t whole = 0;
  int32_t cases = 0;  // that added to `whole`

  // Wilson's interval with one trial for each case, as if a case's answers stood or fell together.
  std::optional<Estimate> Share() const;
  Count Rest() const { return {whole - part, whole, cases}; }
};

struct Summary {
  int32_t cases = 0;
  int32_t steps = 0;
  int32_t same_outputs = 0;
  std::optional<Estimate> agreement;  // this and `kl` are means of the cases' means
  std::optional<Estimate> kl;
  std::array<Count, kQuarters> quarters;
  Count right;
  Count kept;  // of the answers that dense has right
  std::optional<double> slow_share;
  std::optional<double> kv_read_share;
  std::optional<double> fast_step_tokens;  // read in one, on average; unknown for drafts
};

// KL(reference || other) in nats, at a step where both went on with the same token. Tokens whose logprob either lacks
// are pooled into one outcome, which can only lower the result. Whole logits would be 200 KB or more a token.
double KlDivergence(const OutputToken& reference, const OutputToken& other);

// Only what the decode steps of one run have read.
Outcome ReadsOf(const std::vector<OutputToken>& tokens);

// The teacher-forced figures of `forced`, which followed `dense`. Both have top logprobs. The first token comes from
// the prefill, so it is a step only if the policy has a prefill of its own.
Outcome Compare(const std::vector<OutputToken>& dense, const std::vector<OutputToken>& forced,
                bool own_prefill = false);

// The mean, with Student's interval cut to [0, most].
std::optional<Estimate> MeanOf(const std::vector<double>& values, double most);

Summary Summarize(const std::vector<const CaseResult*>& cases, size_t row);

// The answers of dense that `row` loses, over those that `reference` loses. Both ran the same cases, so the interval is
// from their differences case by case. Unknown if `reference` loses none.
std::optional<Estimate> LossRatio(const std::vector<const CaseResult*>& cases, size_t row, size_t reference);

}  // namespace sfi::eval
