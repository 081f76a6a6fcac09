#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <functional>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "kernels/common/trigger.h"
#include "tools/eval/budget.h"
#include "tools/eval/codebase.h"
#include "tools/eval/figures.h"
#include "tools/eval/tasks.h"

namespace sfi::eval {
namespace {

using Interval = std::array<double, 2>;

Interval IntervalOf(const std::optional<Estimate>& estimate) {
  return estimate.value_or(Estimate()).interval.value_or(Interval{-1, -1});
}

void ExpectNear(const Interval& actual, const Interval& expected) {
  EXPECT_NEAR(actual[0], expected[0], 1e-3);
  EXPECT_NEAR(actual[1], expected[1], 1e-3);
}

// A step that went on with token 0, and reports the `known` likeliest of `probabilities`.
OutputToken StepOf(const std::vector<float>& probabilities, size_t known = kMaxTopLogprobs) {
  OutputToken step{.logprob = std::log(probabilities[0]), .kind = StepKind::kFast};
  for (int32_t i = 0; i < std::ssize(probabilities); ++i) step.top_logprobs.push_back({i, std::log(probabilities[i])});
  std::ranges::stable_sort(step.top_logprobs, std::greater(), &TokenLogprob::logprob);
  step.top_logprobs.resize(std::min(known, probabilities.size()));
  step.sampled_token = step.top_logprobs[0].token;
  return step;
}

TEST(Figures, KlIsFromTheReference) {
  const OutputToken even = StepOf({0.5, 0.5});
  const OutputToken skewed = StepOf({0.9, 0.1});
  EXPECT_NEAR(KlDivergence(even, skewed), 0.5 * std::log(0.5 / 0.9) + 0.5 * std::log(0.5 / 0.1), 1e-6);
  EXPECT_NEAR(KlDivergence(skewed, even), 0.9 * std::log(0.9 / 0.5) + 0.1 * std::log(0.1 / 0.5), 1e-6);
  EXPECT_EQ(KlDivergence(skewed, skewed), 0);
}

TEST(Figures, KlKeepsTheForcedTokenAndPoolsWhatEitherSideLacks) {
  const std::vector<float> reference = {0.5, 0.3, 0.15, 0.05};
  const std::vector<float> other = {0.01, 0.4, 0.09, 0.5};
  const double pooled = KlDivergence(StepOf(reference, 2), StepOf(other, 2));
  EXPECT_NEAR(pooled, 0.5 * std::log(0.5 / 0.01) + 0.3 * std::log(0.3 / 0.4) + 0.2 * std::log(0.2 / 0.59), 1e-6);
  EXPECT_LT(pooled, KlDivergence(StepOf(reference), StepOf(other)));
}

TEST(Figures, ThePrefillsTokenCountsForTheOutputButIsNoStep) {
  const OutputToken same = StepOf({0.9, 0.1});
  const OutputToken other = StepOf({0.1, 0.9});
  const std::vector<OutputToken> dense(5, same);
  const Outcome early = Compare(dense, {other, same, same, same, same});
  EXPECT_FALSE(early.same_output);
  EXPECT_EQ(early.total_agreed(), 4);
  EXPECT_EQ(Compare(dense, {same, same, same, other, same}).agreed, (std::array{1, 1, 0, 1}));
  EXPECT_TRUE(Compare(dense, dense).same_output);
}

TEST(Figures, TheTokenOfAPolicysOwnPrefillIsAStepThatReadsNothing) {
  OutputToken same = StepOf({0.9, 0.1});
  same.tokens_read = 10;
  const std::vector<OutputToken> dense(4, same);
  const Outcome outcome = Compare(dense, {StepOf({0.1, 0.9}), same, same, same}, /*own_prefill=*/true);
  EXPECT_EQ(outcome.agreed, (std::array{0, 1, 1, 1}));
  EXPECT_EQ(outcome.total_steps(), 4);
  EXPECT_GT(outcome.kl, 1);
  EXPECT_EQ(outcome.fast_steps, 3);
}

TEST(Figures, LossesAreComparedCaseByCase) {
  // Dense has eight of nine answers, and each row loses the first few.
  const auto losing = [](const std::vector<int32_t>& losses) {
    CaseResult result;
    for (const int32_t lost : losses) {
      std::vector<bool>& right = result.outcomes.emplace_back().right;
      for (int32_t i = 0; i < 9; ++i) right.push_back(i >= lost && (i < 8 || lost > 0));
    }
    return result;
  };
  const std::array results = {losing({0, 2, 1, 2}), losing({0, 8, 4, 3}), losing({0, 2, 1, 1})};
  const CaseResult unanswered{.outcomes = {4, {.right = {false}}}};
  const std::vector<const CaseResult*> cases = {results.data(), &results[1], &results[2], &unanswered};
  // Half in every case leaves no doubt, however much the cases differ.
  ExpectNear(IntervalOf(LossRatio(cases, 2, 1)), {0.5, 0.5});
  ExpectNear(IntervalOf(LossRatio(cases, 3, 1)), {0, 0.5 + 4.303 * 0.25 / std::sqrt(3)});
  EXPECT_FALSE(LossRatio(cases, 1, 0).has_value());
}

TEST(Figures, IntervalsAreStudentsAndWilsons) {
  ExpectNear(IntervalOf(MeanOf({4, 5, 6}, 100)), {2.516, 7.484});
  ExpectNear(IntervalOf(MeanOf({1, 2, 3, 4, 5, 6, 7, 8, 9, 10}, 100)), {3.334, 7.666});
  ExpectNear(IntervalOf(MeanOf({0.5, 1}, 1)), {0, 1});
  EXPECT_EQ(IntervalOf(MeanOf({0.5}, 1)), IntervalOf(std::nullopt));
  ExpectNear(IntervalOf(Count{.part = 80, .whole = 100, .cases = 10}.Share()), {0.490, 0.943});
  ExpectNear(IntervalOf(Count{.part = 30, .whole = 30, .cases = 8}.Share()), {0.676, 1});
}

TEST(Figures, CasesWeighTheSameAndKeptCountsOnlyWhatDenseHas) {
  const CaseResult brief{
      .outcomes = {{.right = {true, true, false}}, {.steps = {2}, .agreed = {1}, .right = {true, false, true}}}};
  const CaseResult lengthy{.outcomes = {{.right = {false}}, {.steps = {50, 50}, .agreed = {50, 50}, .right = {true}}}};
  const CaseResult without_steps{.outcomes = {{}, {}}};
  const Summary summary = Summarize({&brief, &lengthy, &without_steps}, 1);
  EXPECT_EQ(summary.agreement.value_or(Estimate()).value, 0.75);
  EXPECT_EQ((std::array{summary.right.part, summary.right.whole, summary.right.cases}), (std::array{3, 4, 2}));
  EXPECT_EQ((std::array{summary.kept.part, summary.kept.whole, summary.kept.cases}), (std::array{1, 2, 1}));
}

TEST(Budget, EveryPolicyReadsTheSame) {
  for (const int32_t budget : {100, 196, 1000, 1540, 2308, 9000}) {
    for (const Policy& base : {kFastPolicy, kPaperPolicy, Policy{.selected = 0, .recent = 2304, .echo_pages = 0}}) {
      const Policy policy = WithBudget(base, budget).value();
      const int32_t real_tokens = budget - (policy.summary ? 1 : 0);
      EXPECT_TRUE(!policy.SelectsAt(real_tokens) && policy.SelectsAt(real_tokens + 1));
      EXPECT_EQ(policy.selected > 0, base.selected > 0);
      EXPECT_EQ(policy.echo_pages > 0, base.echo_pages > 0);
    }
  }
  EXPECT_EQ(WithBudget(kFastPolicy, 2309).value(), kFastPolicy);
  EXPECT_FALSE(WithBudget(kFastPolicy, 20).ok());
}

TEST(Budget, ThePrefillStaysAsItIs) {
  constexpr Policy kOnlyPrefill{.sparse = false, .prefill_share = 0.25F};
  EXPECT_EQ(WithBudget(kOnlyPrefill, 20).value(), kOnlyPrefill);
  EXPECT_EQ(WithBudget({.prefill_share = 0.25F}, 1000).value().WithDenseDecode(), kOnlyPrefill);
}

TEST(Budget, TheNoiseFloorReadsEverythingInFastSteps) {
  for (int32_t length = 64; length < 5000; ++length) {
    const Policy policy = NoiseFloorPolicy(length);
    ASSERT_TRUE(policy.SelectsAt(length) && policy.recent >= kPromptQueries);
    ASSERT_LE(policy.PackedPages(), kNoiseFloorPackedPages);
    ASSERT_EQ(DecideStep(policy, length + 2000, length, /*is_boundary=*/true), StepKind::kFast);
    const FastView view = ViewOfFastStep(policy, length + 2000, length);
    ASSERT_EQ(view.packed_tokens, view.window_start);
  }
}

Script Write(const Task& task, uint64_t seed, int32_t units) {
  static const Codebase code = Codebase::Index(OwnCode()).value();
  return task.write({seed, units, /*tokens=*/100, [](const std::string& text) { return text.size() / 3; }, &code});
}

TEST(Tasks, AnswersAreInTheDocumentAndNotInTheReplysOpening) {
  for (const Task& task : Tasks()) {
    if (task.matching != Matching::kExact) continue;
    for (const int32_t units : {kFewestUnits, 5, 60, 1500}) {
      const Script script = Write(task, /*seed=*/units, units);
      SCOPED_TRACE(task.name);
      EXPECT_EQ(script.answers.empty(), script.turns.size() == 1);
      for (const std::string& answer : script.answers) {
        EXPECT_TRUE(absl::StrContains(script.turns.front(), answer)) << answer;
        EXPECT_EQ(script.turns.size() % 2, 0);
      }
      if (!script.answers.empty()) {
        EXPECT_FALSE(absl::StrContains(script.turns.back(), script.answers.back()));
      }
    }
  }
}

TEST(Tasks, TheSeedDecidesTheText) {
  for (const Task& task : Tasks()) {
    EXPECT_EQ(Write(task, 1, 20).turns, Write(task, 1, 20).turns);
    EXPECT_NE(Write(task, 1, 20).turns, Write(task, 2, 20).turns);
  }
}

}  // namespace
}  // namespace sfi::eval
