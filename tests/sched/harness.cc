#include "tests/sched/harness.h"

#include <algorithm>

namespace sfi::testing {

SchedulerOptions OptionsFor(int32_t num_pages, int32_t max_num_seqs, int32_t max_num_batched_tokens) {
  return {.limits = {.vocab_size = kFakeVocabulary + 1,
                     .num_pages = num_pages,
                     .max_model_len = num_pages * kPageTokens,
                     .max_num_seqs = max_num_seqs,
                     .max_num_batched_tokens = max_num_batched_tokens,
                     .selector_tokens = int64_t{max_num_seqs} * num_pages * kPageTokens,
                     .max_sampled_tokens = max_num_seqs * (kMaxDrafts + 1),
                     .max_drafts = kMaxDrafts},
          .max_packed_pages = kTinyExact.MaxPackedPages()};
}

TokenRequest MakeRequest(RequestId id, int32_t prompt_length, int32_t max_tokens, uint64_t text) {
  TokenRequest request{.id = id, .max_tokens = max_tokens, .sampling = {.seed = id}, .policy = kDensePolicy};
  for (int32_t i = 0; i < prompt_length; ++i) {
    request.prompt.push_back(static_cast<int32_t>(RandomBits(MixBits(text), i) % kFakeVocabulary));
  }
  return request;
}

int64_t Transcript::Count(StepKind kind) const { return std::ranges::count(kinds, kind); }

void Transcript::Apply(const RequestUpdate& update) {
  Require(!finish, "nothing follows a request's end");
  if (update.cached_tokens) {
    Require(!cached_tokens, "cached_tokens is set once");
    cached_tokens = update.cached_tokens;
  }
  for (const OutputToken& output : update.tokens) {
    Require(cached_tokens.has_value(), "cached_tokens comes before the first token");
    if (request.scores_prompt && output.context_tokens < std::ssize(request.prompt)) {
      ++scored;
      Require(output.context_tokens == scored && output.token == request.prompt[scored], "scores come in order");
      continue;
    }
    Require(output.context_tokens == std::ssize(request.prompt) + std::ssize(tokens), "no token is lost or repeated");
    tokens.push_back(output.token);
    kinds.push_back(output.kind);
    Require(output.tokens_read == output.draft_steps * kFakeDraftRead, "a verify row reports what its drafts read");
    if (output.drafts > 0) draft_lengths.push_back(output.drafts);
    draft_steps += output.draft_steps;
    outcomes.push_back(output.draft);
    accepted_drafts += output.accepted_drafts;
  }
  finish = update.finish;
  error = update.error;
  Require(error.ok() == (finish != FinishReason::kError), "an error, and only an error, has a cause");
}

Harness::Harness(const SchedulerOptions& options, uint64_t seed)
    : scheduler_(options), executor_(options.limits, seed) {}

void Harness::Add(const TokenRequest& request) {
  transcripts_[request.id].request = request;
  executor_.Expect(request);
  scheduler_.Add(request);
  TakeUpdates();
}

void Harness::Cancel(RequestId id) {
  scheduler_.Cancel(id);
  TakeUpdates();
}

const StepPlan* Harness::Submit() {
  if (in_flight_ == kMaxStepsInFlight) return nullptr;
  const StepPlan* plan = scheduler_.Plan();
  TakeUpdates();
  if (plan == nullptr) {
    Require(in_flight_ > 0 || scheduler_.idle(), "a scheduler with requests and no step in flight plans one");
    return nullptr;
  }
  executor_.Submit(*plan);
  loads_.push_back(executor_.last_load());
  loads_.back().awaited = in_flight_++ == 0;
  for (const RequestId id : executor_.last_rows()) Require(!transcripts_.at(id).finish, "no row follows the end");
  if (plan->masked_slots.empty()) return plan;
  while (in_flight_ > 1) Collect();
  const auto request_in = [this](int32_t slot) { return executor_.RequestIn(slot); };
  Require(std::ranges::equal(scheduler_.MaskedRows(), plan->masked_slots, {}, &MaskedRow::id, request_in),
          "each mask goes to its own request");
  return plan;
}

void Harness::Collect() {
  if (in_flight_ == 0) return;
  --in_flight_;
  const std::optional<double> seconds = step_seconds_ ? std::optional(step_seconds_(loads_.front())) : std::nullopt;
  loads_.pop_front();
  seconds_ += seconds.value_or(0);
  scheduler_.Commit(executor_.Collect(), seconds);
  TakeUpdates();
}

void Harness::Step() {
  while (Submit() != nullptr) {
  }
  Collect();
}

void Harness::Drain() {
  constexpr int kMostSteps = 100'000;
  for (int step = 0; !scheduler_.idle(); ++step) {
    Require(step < kMostSteps, "every request ends");
    Step();
  }
  Require(load().referenced_pages == 0, "an idle scheduler references no page");
}

void Harness::TakeUpdates() {
  for (const RequestUpdate& update : scheduler_.TakeUpdates()) transcripts_.at(update.id).Apply(update);
}

}  // namespace sfi::testing
