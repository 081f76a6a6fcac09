// Seeded runs of the scheduler against FakeExecutor, which checks every plan. A failure names the seed that repeats it.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <stdexcept>
#include <string>
#include <utility>

#include "tests/sched/harness.h"

namespace sfi::testing {
namespace {

constexpr int32_t kAmplePages = 320;  // more than all the requests of a run can hold

// How often the runs reached each hard case.
using Coverage = std::map<std::string, int64_t>;

class Simulation {
 public:
  // With `skims`, prompts are long enough for sparse prefill, and some ask for it.
  Simulation(uint64_t seed, bool skims, Coverage& coverage)
      : random_(seed), skims_(skims), options_(RandomOptions()), harness_(options_, seed), coverage_(coverage) {}

  void Run() {
    const int32_t requests = Between(1, 14);
    const int32_t arrival_odds = Between(1, 25);
    for (int32_t turn = 0; added_ < requests || !harness_.idle(); ++turn) {
      Require(turn < 100'000, "every request ends");
      if (added_ < requests && OneIn(arrival_odds)) harness_.Add(RandomRequest());
      if (cancels_ && OneIn(40)) {
        coverage_["cancels during transfers"] += harness_.executor().has_transfers() ? 1 : 0;
        harness_.Cancel(Between(0, added_ + 1));
      }
      if (OneIn(2000)) harness_.executor().RunShortOfHostMemory();
      const int64_t preemptions = harness_.load().preemptions;
      // Results come early or late, so plans are made with no step, or one, uncommitted.
      if (OneIn(3) || harness_.Submit() == nullptr) {
        harness_.Collect();
      } else {
        CheckNothingStarves();
      }
      CheckLoad();
      coverage_["preemptions during transfers"] +=
          harness_.executor().has_transfers() ? harness_.load().preemptions - preemptions : 0;
    }
    for (const auto& [id, transcript] : harness_.transcripts()) CheckTranscript(transcript);
    coverage_["preemptions"] += harness_.load().preemptions;
    coverage_["pages offloaded"] += harness_.executor().CopiesFrom(Store::kDevicePages);
    coverage_["pages restored"] += harness_.executor().CopiesFrom(Store::kHostPages);
    coverage_["states saved"] += harness_.executor().CopiesFrom(Store::kSlotStates);
    coverage_["states restored"] += harness_.executor().CopiesFrom(Store::kSnapshots);
    if (skims_) coverage_["hits of sparse prefills"] += harness_.executor().skimmed_hits();
    CheckWholePoolIsUsable();
  }

 private:
  int32_t Between(int32_t low, int32_t high) { return std::uniform_int_distribution(low, high)(random_); }
  bool OneIn(int32_t odds) { return Between(1, odds) == 1; }

  SchedulerOptions RandomOptions() {
    const int32_t pages = skims_ ? Between(60, 130) : OneIn(5) ? kAmplePages : Between(6, OneIn(4) ? 80 : 20);
    const int32_t slots = Between(1, 20);
    SchedulerOptions options = OptionsFor(pages, slots, OneIn(3) ? Between(16, 20) : Between(16, 150));
    if (skims_) options.limits.max_num_batched_tokens += Between(100, 300);
    options.limits.max_model_len = std::min(options.limits.max_model_len, Between(200, 300) * (skims_ ? 4 : 1));
    if (OneIn(2)) options.limits.selector_tokens = RoundUp(options.limits.max_model_len, kPageTokens);
    options.prefix_caching = !OneIn(8);
    options.patience_steps = Between(0, 20);
    if (OneIn(2)) options.limits.max_sampled_tokens = 8;
    if (OneIn(4)) options.limits.max_drafts = Between(1, 15);
    if (OneIn(2)) options.limits.num_host_pages = Between(1, 40);
    if (OneIn(2)) options.least_prefill = Between(1, 40);
    if (OneIn(4)) options.limits.num_snapshots = Between(1, 6);
    // Contexts weigh enough that drafts pay, and some steps are too long for them.
    options.limits.device = Device::kCuda;
    options.limits.weight_bytes = int64_t{1} << Between(24, 34);
    options.limits.page_bytes = int64_t{1} << Between(26, 31);
    options.dictate = [this](RequestId, std::span<const int32_t>) {
      std::vector<DictatedToken> dictated(OneIn(3) ? Between(1, 9) : 0);
      for (DictatedToken& own : dictated) own = {Between(0, 9), {Between(0, 9)}};
      return dictated;
    };
    return options;
  }

  TokenRequest RandomRequest() {
    const int32_t longest = options_.limits.max_model_len;
    const int32_t prompt_length = skims_ ? Between(400, longest - 100) : Between(1, OneIn(2) ? 40 : longest * 3 / 4);
    const int32_t room = longest - prompt_length;
    const int32_t max_tokens = Between(1, OneIn(10) ? longest : std::min(OneIn(3) ? room : 120, room));
    TokenRequest request = MakeRequest(++added_, prompt_length, max_tokens, Between(0, 2));
    if (added_ > 1 && OneIn(4)) {
      // The next turn of a conversation asks for the very pages that an earlier request's decoding wrote.
      const Transcript& earlier = harness_[Between(1, added_ - 1)];
      request.prompt = earlier.request.prompt;
      request.prompt.insert(request.prompt.end(), earlier.tokens.begin(), earlier.tokens.end());
      request.prompt.resize(request.prompt.size() + Between(0, 20), 1);
      request.max_tokens = Between(1, 20);
    }
    if (OneIn(4)) request.prompt[random_() % request.prompt.size()] = OneIn(6) ? kFakePoison : 0;
    if (OneIn(2)) request.policy = kTinyPolicy;
    if (OneIn(3)) {
      request.policy = kTinyExact;
      request.policy.always_draft = !OneIn(3);
      if (OneIn(3)) request.policy.selected = 8;  // leaves room for larger selections
      if (OneIn(4)) request.policy.max_drafts = Between(1, kMaxDrafts);
      request.sampling.forced_acceptance = static_cast<float>(Between(2, 10)) / 10;
    }
    if (OneIn(4)) request.policy.selected = Between(0, kTinyPolicy.selected);
    if (grammars_ && OneIn(2)) request.grammar.structural_tag = "{}";
    if (OneIn(5)) request.cache_salt = "tenant";
    if (OneIn(4)) request.stop_tokens = {Between(0, 9), Between(0, 9)};
    if (priorities_) request.priority = Between(-1, 1);
    request.client = Between(1, clients_);
    if (OneIn(4)) request.forced_tokens.resize(Between(1, request.max_tokens));
    for (int32_t& token : request.forced_tokens) token = OneIn(300) ? kFakePoison : Between(0, 9);
    if (request.forced_tokens.size() > 8 && OneIn(2)) {
      // Text that repeats itself is copied.
      for (size_t i = Between(1, 8), period = i; i < request.forced_tokens.size(); ++i) {
        if (!OneIn(20)) request.forced_tokens[i] = request.forced_tokens[i - period];
      }
    }
    if (OneIn(4)) request.replayed_drafts.resize(request.forced_tokens.size());
    request.scores_prompt = !request.policy.sparse && request.grammar.empty() && OneIn(4);
    if (skims_ && !request.scores_prompt && !OneIn(3)) {
      request.policy.prefill_share = OneIn(5) ? 0.5F : 0.25F;
      request.policy.prefill_floor = OneIn(8) ? 400 : 0;
      request.policy.prefill_tail = OneIn(8) ? 100 : kPromptQueries;
    }
    for (DraftOutcome& outcome : request.replayed_drafts) outcome = {static_cast<float>(Between(0, 5)), !OneIn(5)};
    return request;
  }

  // Rows may take turns, a preemption or a transfer takes steps to free its pages, and a cached turn may pass the head
  // of the queue. Nothing else may hold up the oldest request, or with pages to spare any request that has begun to
  // decode, unless it makes way for another client.
  void CheckNothingStarves() {
    const bool had_transfers = std::exchange(has_transfers_, harness_.executor().has_transfers());
    const bool runs_cached_turn = std::ranges::any_of(harness_.transcripts(), [](const auto& other) {
      return !other.second.finish && other.second.cached_tokens > 0;
    });
    bool oldest = !priorities_ && clients_ == 1;
    for (const auto& [id, transcript] : harness_.transcripts()) {
      if (transcript.finish) continue;
      const bool decoding_freely =
          options_.limits.num_pages == kAmplePages && clients_ == 1 && !transcript.tokens.empty();
      const bool was_passed = !transcript.cached_tokens && runs_cached_turn;
      const bool must_advance = (std::exchange(oldest, false) && !had_transfers && !was_passed) || decoding_freely;
      const bool has_row = std::ranges::count(harness_.executor().last_rows(), id) > 0;
      steps_without_row_[id] = has_row || !must_advance ? 0 : steps_without_row_[id] + 1;
      Require(steps_without_row_[id] <= 2 * added_ + 2, "no request starves");
    }
  }

  void CheckLoad() const {
    const WorkerLoad load = harness_.load();
    const auto open = std::ranges::count_if(harness_.transcripts(), [](const auto& t) { return !t.second.finish; });
    Require(load.running + load.waiting == open, "every open request is running or waiting");
    Require(!harness_.idle() || load.referenced_pages == 0, "an idle scheduler references no page");
  }

  void CheckTranscript(const Transcript& transcript) {
    const TokenRequest& request = transcript.request;
    const std::vector<int32_t>& tokens = transcript.tokens;
    Require(transcript.finish.has_value(), "every request ends");
    const bool too_long = std::ssize(request.prompt) + request.max_tokens > options_.limits.max_model_len;
    Require(too_long == absl::IsInvalidArgument(transcript.error), "what cannot fit, and only that, is refused");
    coverage_["refusals"] += too_long ? 1 : 0;
    if (too_long) return;

    // Up to its first fast step any request is dense, and after it forced tokens still hold.
    const std::vector<int32_t> solo = SoloDenseOutput(request);
    const auto dense = std::ranges::find(transcript.kinds, StepKind::kFast) - transcript.kinds.begin();
    const auto known = std::min(std::ssize(tokens), std::max(dense, std::ssize(request.forced_tokens)));
    Require(known <= std::ssize(solo) && std::equal(tokens.begin(), tokens.begin() + known, solo.begin()),
            "dense and forced tokens are those of a solo run");
    Require(!request.policy.Verifies() || dense == std::ssize(tokens), "no draft is sent");
    const int64_t cut = transcript.accepted_drafts - transcript.Count(StepKind::kVerified);
    Require(cut == 0 || (cut > 0 && transcript.finish == FinishReason::kStop), "only a stop drops accepted drafts");
    const bool stopped =
        tokens.size() > request.forced_tokens.size() && std::ranges::count(request.stop_tokens, tokens.back()) > 0;
    Require(stopped == (transcript.finish == FinishReason::kStop), "a sampled stop token stops");
    Require(stopped || (std::ssize(tokens) == request.max_tokens) == (transcript.finish == FinishReason::kLength),
            "max_tokens is met exactly");
    const bool poisoned =
        std::ranges::count(request.prompt, kFakePoison) + std::ranges::count(request.forced_tokens, kFakePoison) > 0;
    Require(transcript.finish != FinishReason::kError || poisoned, "a non-finite row fails alone");

    const bool was_scored = request.scores_prompt && !tokens.empty();
    Require(!was_scored || transcript.scored + 1 == std::ssize(request.prompt), "the whole prompt is scored");

    coverage_["scored prompts"] += was_scored ? 1 : 0;
    coverage_["fast steps"] += transcript.Count(StepKind::kFast);
    coverage_["first refreshes"] += transcript.Count(StepKind::kRefreshFirst);
    const bool drafted = !transcript.draft_lengths.empty();
    coverage_["accepted drafts"] += transcript.accepted_drafts;
    coverage_["drafts without fast steps"] += transcript.accepted_drafts > transcript.draft_steps ? 1 : 0;
    coverage_["drafts that the costs chose"] += request.policy.always_draft ? 0 : transcript.draft_steps;
    coverage_["dropped selections"] +=
        request.policy.Verifies() && transcript.Count(StepKind::kRefreshFirst) > transcript.Count(StepKind::kPrefill);
    coverage_["stops among accepted drafts"] += cut > 0 ? 1 : 0;
    coverage_["preemptions of drafting requests"] += drafted && transcript.Count(StepKind::kPrefill) > 1 ? 1 : 0;
    coverage_["cancels of drafting requests"] += drafted && transcript.finish == FinishReason::kCancelled ? 1 : 0;
    coverage_["cache hits"] += transcript.cached_tokens.value_or(0) > 0 ? 1 : 0;
    coverage_["stops"] += stopped ? 1 : 0;
    coverage_["cancels"] += transcript.finish == FinishReason::kCancelled ? 1 : 0;
    coverage_["non-finite rows"] += transcript.finish == FinishReason::kError ? 1 : 0;
    coverage_["forced resumptions"] += !request.forced_tokens.empty() && transcript.Count(StepKind::kPrefill) > 1;
  }

  // A leaked or doubly freed page would show in the longest request that the limits allow.
  void CheckWholePoolIsUsable() {
    const TokenRequest request = MakeRequest(++added_, options_.limits.max_model_len - 2, 2, /*text=*/0);
    harness_.Add(request);
    harness_.Drain();
    Require(harness_[request.id].tokens == SoloDenseOutput(request), "the whole pool is usable afterwards");
  }

  std::mt19937_64 random_;
  bool skims_;
  SchedulerOptions options_;
  Harness harness_;
  Coverage& coverage_;
  bool priorities_ = OneIn(3);
  int32_t clients_ = OneIn(3) ? Between(2, 4) : 1;
  bool cancels_ = OneIn(2);
  bool grammars_ = OneIn(4);
  int32_t added_ = 0;
  bool has_transfers_ = false;  // at the last step
  std::map<RequestId, int32_t> steps_without_row_;
};

void Simulate(uint64_t first_seed, uint64_t seeds, Coverage& coverage, bool skims = false) {
  for (uint64_t seed = first_seed; seed < first_seed + seeds; ++seed) {
    try {
      Simulation(seed, skims, coverage).Run();
    } catch (const std::logic_error& broken) {
      FAIL() << "seed " << seed << " broke the rule: " << broken.what();
    }
  }
}

TEST(SchedulerSimulation, KeepsItsInvariantsOverThousandsOfSeeds) {
  Coverage coverage;
  ASSERT_NO_FATAL_FAILURE(Simulate(0, 5000, coverage));
  for (const auto& [hard_case, count] : coverage) EXPECT_GE(count, 50) << "the runs hardly reach " << hard_case;
}

TEST(SchedulerSimulation, KeepsSparsePrefillsApart) {
  Coverage coverage;
  ASSERT_NO_FATAL_FAILURE(Simulate(0, 300, coverage, /*skims=*/true));
  for (const char* hard_case : {"hits of sparse prefills", "preemptions", "pages restored", "states restored"}) {
    EXPECT_GE(coverage[hard_case], 20) << "the runs hardly reach " << hard_case;
  }
}

// Few enough for the quick sanitized run, which leaves out the test above.
TEST(SchedulerSimulation, KeepsItsInvariantsOverAFewMoreSeeds) {
  Coverage coverage;
  Simulate(5000, 300, coverage);
}

}  // namespace
}  // namespace sfi::testing
