#include "tools/eval/figures.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/check.h"

namespace sfi::eval {
namespace {

constexpr double kNormalQuantile = 1.959964;

// The 97.5th percentile. Past the table, a series in 1 / degrees is right to 0.1%.
double StudentQuantile(size_t degrees) {
  constexpr std::array kFirst = {12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306};
  if (degrees <= kFirst.size()) return kFirst[degrees - 1];
  const double inverse = 1.0 / static_cast<double>(degrees);
  return kNormalQuantile + inverse * (2.3723 + inverse * (2.8225 + inverse * 2.5558));
}

void Add(Count& count, int64_t part, int64_t whole) {
  count.part += static_cast<int32_t>(part);
  count.whole += static_cast<int32_t>(whole);
  count.cases += whole > 0 ? 1 : 0;
}

int32_t RightOfDense(const CaseResult& result) {
  return static_cast<int32_t>(std::ranges::count(result.outcomes.front().right, true));
}

int32_t Kept(const CaseResult& result, size_t row) {
  const std::vector<bool>& right = result.outcomes[row].right;
  int32_t kept = 0;
  for (size_t i = 0; i < right.size(); ++i) kept += right[i] && result.outcomes.front().right[i] ? 1 : 0;
  return kept;
}

}  // namespace

int32_t Outcome::total_steps() const { return std::reduce(steps.begin(), steps.end()); }
int32_t Outcome::total_agreed() const { return std::reduce(agreed.begin(), agreed.end()); }

std::optional<Estimate> Count::Share() const {
  if (whole == 0) return std::nullopt;
  const double share = static_cast<double>(part) / whole;
  if (cases < 2) return Estimate{share};
  const double pull = kNormalQuantile * kNormalQuantile / cases;
  const double centre = (share + pull / 2) / (1 + pull);
  const double radius = std::sqrt(pull * share * (1 - share) + pull * pull / 4) / (1 + pull);
  return Estimate{share, {{std::clamp(centre - radius, 0.0, share), std::clamp(centre + radius, share, 1.0)}}};
}

double KlDivergence(const OutputToken& reference, const OutputToken& other) {
  SFI_CHECK(reference.token == other.token);
  double divergence = 0;
  double reference_rest = 1;
  double other_rest = 1;
  const auto add = [&](double ours, double theirs) {
    divergence += std::exp(ours) * (ours - theirs);
    reference_rest -= std::exp(ours);
    other_rest -= std::exp(theirs);
  };
  add(reference.logprob, other.logprob);
  for (const auto& [token, logprob] : reference.top_logprobs) {
    const auto found = std::ranges::find(other.top_logprobs, token, &TokenLogprob::token);
    if (token != reference.token && found != other.top_logprobs.end()) add(logprob, found->logprob);
  }
  constexpr double kRounding = 1e-6;  // of a sum of probabilities from floats
  add(std::log(std::max(reference_rest, kRounding)), std::log(std::max(other_rest, kRounding)));
  return std::max(divergence, 0.0);
}

Outcome ReadsOf(const std::vector<OutputToken>& tokens) {
  Outcome outcome;
  for (size_t i = 1; i < tokens.size(); ++i) {
    const OutputToken& token = tokens[i];
    outcome.slow_steps += IsSlow(token.kind) ? 1 : 0;
    outcome.fast_steps += token.kind == StepKind::kFast ? 1 : 0;
    outcome.drafts += token.drafts;
    outcome.tokens_read += token.tokens_read;
    outcome.fast_tokens_read += token.kind == StepKind::kFast ? token.tokens_read : 0;
    outcome.context_tokens += token.context_tokens;
  }
  return outcome;
}

Outcome Compare(const std::vector<OutputToken>& dense, const std::vector<OutputToken>& forced, bool own_prefill) {
  SFI_CHECK(dense.size() == forced.size());
  Outcome outcome = ReadsOf(forced);
  outcome.same_output = std::ranges::equal(dense, forced, {}, &OutputToken::token, &OutputToken::sampled_token);
  const size_t first = own_prefill ? 0 : 1;
  for (size_t i = first; i < dense.size(); ++i) {
    const size_t quarter = (i - first) * kQuarters / (dense.size() - first);
    ++outcome.steps[quarter];
    outcome.agreed[quarter] += dense[i].top_logprobs.at(0).token == forced[i].top_logprobs.at(0).token ? 1 : 0;
    outcome.kl += KlDivergence(dense[i], forced[i]);
  }
  return outcome;
}

std::optional<Estimate> MeanOf(const std::vector<double>& values, double most) {
  if (values.empty()) return std::nullopt;
  const auto count = static_cast<double>(values.size());
  const double mean = std::accumulate(values.begin(), values.end(), 0.0) / count;
  if (values.size() < 2) return Estimate{mean};
  double squares = 0;
  for (const double value : values) squares += (value - mean) * (value - mean);
  const double radius = StudentQuantile(values.size() - 1) * std::sqrt(squares / (count - 1) / count);
  return Estimate{mean, {{std::max(mean - radius, 0.0), std::min(mean + radius, most)}}};
}

Summary Summarize(const std::vector<const CaseResult*>& cases, size_t row) {
  Summary summary{.cases = static_cast<int32_t>(cases.size())};
  std::vector<double> agreements;
  std::vector<double> divergences;
  double slow_steps = 0;
  double fast_steps = 0;
  double drafts = 0;
  double tokens_read = 0;
  double fast_tokens_read = 0;
  double context_tokens = 0;
  for (const CaseResult* result : cases) {
    const Outcome& outcome = result->outcomes[row];
    if (const double steps = outcome.total_steps(); steps > 0) {
      agreements.push_back(outcome.total_agreed() / steps);
      divergences.push_back(outcome.kl / steps);
    }
    for (int32_t i = 0; i < kQuarters; ++i) Add(summary.quarters[i], outcome.agreed[i], outcome.steps[i]);
    Add(summary.right, std::ranges::count(outcome.right, true), std::ssize(outcome.right));
    Add(summary.kept, Kept(*result, row), RightOfDense(*result));
    summary.steps += outcome.total_steps();
    summary.same_outputs += outcome.same_output ? 1 : 0;
    slow_steps += outcome.slow_steps;
    fast_steps += outcome.fast_steps;
    drafts += outcome.drafts;
    tokens_read += static_cast<double>(outcome.tokens_read);
    fast_tokens_read += static_cast<double>(outcome.fast_tokens_read);
    context_tokens += static_cast<double>(outcome.context_tokens);
  }
  summary.agreement = MeanOf(agreements, 1);
  summary.kl = MeanOf(divergences, HUGE_VAL);
  if (context_tokens > 0) {
    summary.slow_share = slow_steps / (slow_steps + fast_steps + drafts);
    summary.kv_read_share = tokens_read / context_tokens;
  }
  if (fast_steps > 0) summary.fast_step_tokens = fast_tokens_read / fast_steps;
  return summary;
}

std::optional<Estimate> LossRatio(const std::vector<const CaseResult*>& cases, size_t row, size_t reference) {
  std::vector<std::array<double, 2>> losses;
  double ours = 0;
  double theirs = 0;
  for (const CaseResult* result : cases) {
    const double right = RightOfDense(*result);
    if (right == 0) continue;
    losses.push_back({right - Kept(*result, row), right - Kept(*result, reference)});
    ours += losses.back()[0];
    theirs += losses.back()[1];
  }
  if (theirs == 0) return std::nullopt;
  // The delta method: these values have the ratio as their mean, and to first order its variance.
  const double ratio = ours / theirs;
  const double mean_of_theirs = theirs / static_cast<double>(losses.size());
  std::vector<double> values;
  values.reserve(losses.size());
  for (const auto& [our, their] : losses) values.push_back(ratio + (our - ratio * their) / mean_of_theirs);
  return MeanOf(values, HUGE_VAL);
}

}  // namespace sfi::eval
