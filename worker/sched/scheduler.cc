#include "worker/sched/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/check.h"
#include "common/choice_id.h"

namespace sfi {

Scheduler::Scheduler(SchedulerOptions options)
    : options_(std::move(options)),
      cache_(options_.limits.num_pages, options_.limits.num_host_pages, options_.limits.num_snapshots),
      free_slots_(options_.limits.max_num_seqs),
      costs_(options_.limits) {
  const WorkerLimits& limits = options_.limits;
  SFI_CHECK(limits.max_num_seqs > 0 && limits.max_num_batched_tokens >= kPromptQueries);
  SFI_CHECK(PagesFor(limits.max_model_len) <= limits.num_pages);
  SFI_CHECK(options_.max_packed_pages == 0 || limits.selector_tokens >= RoundUp(limits.max_model_len, kPageTokens));
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::Add(TokenRequest request) {
  const RequestId id = request.id;
  SFI_CHECK(!sequences_.contains(id));
  if (absl::Status refusal = CheckFits(request); !refusal.ok()) {
    updates_.push_back({.id = id, .finish = FinishReason::kError, .error = std::move(refusal)});
    return;
  }
  if (!options_.limits.sparse_prefill) request.policy = request.policy.WithDensePrefill();
  Sequence& sequence = sequences_.emplace(id, Sequence(std::move(request), arrivals_++)).first->second;
  sequence.arrival_step = steps_;
  sequence.arrival_seconds = seconds_;
  CountRequest(sequence.request, 1);
  waiting_.insert(&sequence);
  // Its other choices have the same prompt.
  if (ChoiceOf(id) == 0)
    sequence.cached_when_queued = cache_.Await(sequence.arrival, sequence.kv_salt, sequence.tokens);
  if (*waiting_.begin() == &sequence) blocked_by_ = Obstacle::kNone;
}

absl::Status Scheduler::CheckFits(const TokenRequest& request) const {
  if (request.prompt.empty() || request.max_tokens < 1 || std::ssize(request.forced_tokens) > request.max_tokens) {
    return absl::InvalidArgumentError("a request needs a prompt, and a max_tokens of at least 1 and its forced tokens");
  }
  if (!request.replayed_drafts.empty() && request.replayed_drafts.size() != request.forced_tokens.size()) {
    return absl::InvalidArgumentError("a request that replays drafts needs one for each forced token");
  }
  const bool is_dense = !request.policy.sparse && !request.policy.PrefillsSparsely();
  if (request.scores_prompt && (!is_dense || request.sampling.HasPenalties() || !request.grammar.empty())) {
    return absl::InvalidArgumentError("a request that scores its prompt must be dense, with no penalty or grammar");
  }
  const int64_t total = std::ssize(request.prompt) + request.max_tokens;
  if (total > options_.limits.max_model_len) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "This model's maximum context length is %d tokens, but the request needs %d: %d of prompt and %d of output",
        options_.limits.max_model_len, total, request.prompt.size(), request.max_tokens));
  }
  const Policy& policy = request.policy;
  if (policy.SelectsAt(static_cast<int32_t>(total) - 1) && policy.PackedPages() > options_.max_packed_pages) {
    return absl::InvalidArgumentError(
        absl::StrFormat("the policy packs %d pages, but the worker was started for policies of at most %d",
                        policy.PackedPages(), options_.max_packed_pages));
  }
  return absl::OkStatus();
}

void Scheduler::Cancel(RequestId id, absl::Status why) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end() || found->second.state == Sequence::State::kFinished) return;
  if (absl::IsCancelled(why)) {
    updates_.push_back({.id = id, .finish = FinishReason::kCancelled});
  } else {
    updates_.push_back({.id = id, .finish = FinishReason::kError, .error = std::move(why)});
  }
  Finish(found->second);
  ReleaseIfDrained(found->second);
}

std::vector<MaskedRow> Scheduler::MaskedRows() const {
  SFI_CHECK(uncommitted_.size() == 1);
  std::vector<MaskedRow> masked;
  for (const Row& row : uncommitted_.front().rows) {
    if (row.masked()) masked.push_back({row.sequence->request.id, row.role.drafts});
  }
  return masked;
}

void Scheduler::Fail(MaskFailure failure) {
  if (failure.sound_tokens == 0) return Cancel(failure.id, std::move(failure.error));
  SFI_CHECK(uncommitted_.size() == 1);
  std::vector<Row>& rows = uncommitted_.front().rows;
  const auto row = std::ranges::find(rows, failure.id, [](const Row& own) { return own.sequence->request.id; });
  SFI_CHECK(row != rows.end());
  row->failure = std::move(failure);
}

void Scheduler::Withdraw(RequestId id) {
  Sequence& sequence = sequences_.at(id);
  if (sequence.state == Sequence::State::kRunning) Requeue(sequence);
}

void Scheduler::SetMaskTiming(RequestId id, MaskTiming timing) {
  const auto found = sequences_.find(id);
  if (found == sequences_.end()) return;
  Sequence& sequence = found->second;
  sequence.mask_timing = timing;
  if (sequence.state != Sequence::State::kWaiting) return;
  if (timing == MaskTiming::kAwaited) {
    waiting_.erase(&sequence);
  } else {
    waiting_.insert(&sequence);
  }
  ranks_are_stale_ = true;
}

void Scheduler::Commit(StepResult result, std::optional<double> seconds) {
  SFI_CHECK(!uncommitted_.empty() && uncommitted_.front().rows.size() == result.rows.size());
  auto& [rows, load, awaits_transfers] = uncommitted_.front();
  cache_.transfers().SetFinished(result.finished_transfers);
  if (result.host_memory_is_short) cache_.StopGrowingHostTier();
  updates_.reserve(updates_.size() + rows.size());
  backoff_.Tick();
  last_step_seconds_ = seconds.value_or(0);
  seconds_ += last_step_seconds_;
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::vector<OutputToken>& tokens = result.rows[i].tokens;
    // The device chose this refresh, so the plan could not count it.
    if (rows[i].role.mode == DecodeMode::kTriggered && !tokens.empty() && IsRefresh(tokens.front().kind)) {
      load.dense_context += tokens.front().context_tokens;
      load.selecting_context += tokens.front().context_tokens;
    }
    CommitRow(rows[i], result.rows[i]);
    ReleaseIfDrained(*rows[i].sequence);
  }
  if (seconds && !awaits_transfers) costs_.Observe(load, *seconds);
  uncommitted_.pop_front();
}

void Scheduler::CommitRow(const Row& row, RowResult& result) {
  Sequence& sequence = *row.sequence;
  Residency& residency = sequence.residency;
  if (sequence.request.scores_prompt) CommitScores(sequence, result.tokens);
  SFI_CHECK(result.slot == residency.slot && std::ssize(result.tokens) <= row.max_tokens);
  --residency.rows_in_flight;
  residency.tokens_in_flight -= row.max_tokens;
  const bool running = sequence.state == Sequence::State::kRunning;

  if (result.non_finite) {
    residency.exact = false;
    if (!running) return;
    updates_.push_back({.id = sequence.request.id,
                        .finish = FinishReason::kError,
                        .error = absl::InternalError("the model gave logits that are not finite for this request")});
    Finish(sequence);
    return;
  }
  if (running && row.role.mode != DecodeMode::kTriggered) CommitDrafts(row, result);
  // A chunk's KV is worth caching even if its request has gone: a retry or a readmission will look for it.
  if (row.prefill_end > 0) {
    if (residency.exact) residency.exact_length = row.prefill_end;
    blocked_by_ = Obstacle::kNone;
  }
  if (running && !result.tokens.empty()) {
    RequestUpdate update{.id = sequence.request.id, .tokens = std::move(result.tokens)};
    size_t kept = 0;
    while (kept < update.tokens.size() && !update.finish) {
      if (row.failure && std::cmp_equal(kept, row.failure->sound_tokens)) {
        update.finish = FinishReason::kError;
        update.error = row.failure->error;
        break;
      }
      const OutputToken& output = update.tokens[kept++];
      if (output.kind == StepKind::kFast) residency.exact = false;
      if (residency.exact) residency.exact_length = sequence.length();
      update.finish = sequence.Append(output.token);
    }
    update.tokens.resize(kept);
    residency.last_token_seconds = seconds_;
    if (update.finish) Finish(sequence);
    updates_.push_back(std::move(update));
  }
  PublishExactPages(sequence);
}

// Takes the prompt's tokens out of a row's, and reports those that are new: a preempted request repeats some.
void Scheduler::CommitScores(Sequence& sequence, std::vector<OutputToken>& tokens) {
  RequestUpdate update{.id = sequence.request.id};
  for (const OutputToken& token : tokens) {
    const bool is_new = token.context_tokens > sequence.scored_tokens && token.context_tokens < sequence.prompt_length;
    if (!is_new || sequence.state != Sequence::State::kRunning) continue;
    sequence.scored_tokens = token.context_tokens;
    update.tokens.push_back(token);
  }
  std::erase_if(tokens, [&](const OutputToken& token) { return token.context_tokens < sequence.length(); });
  if (!update.tokens.empty()) updates_.push_back(std::move(update));
}

void Scheduler::CommitDrafts(const Row& row, RowResult& result) {
  Drafter& drafter = row.sequence->StartDrafter();
  if (row.role.mode == DecodeMode::kDraft) return drafter.CommitDraft(row.guesses, result);
  SFI_CHECK(!result.tokens.empty());
  drafter.CommitVerify(row.role, result.tokens);
  const OutputToken& first = result.tokens.front();
  if (first.draft_steps > 0) backoff_.RecordVerify(first.accepted_drafts > 0);
}

void Scheduler::PublishExactPages(Sequence& sequence) {
  if (!options_.prefix_caching) return;
  Residency& residency = sequence.residency;
  const std::string& salt = sequence.kv_salt;
  std::vector<int32_t>& pages = residency.context_pages;
  for (int32_t& next = residency.published_pages; next < residency.exact_length / kPageTokens; ++next) {
    if (cache_.Publish(salt, sequence.tokens, pages, next)) continue;
    // For want of a snapshot, a request computes pages again that others use, perhaps for as long as it runs.
    const auto twin =
        options_.limits.num_snapshots > 0 ? cache_.ShareTwin(salt, sequence.tokens, pages, next) : std::nullopt;
    if (!twin) break;
    residency.duplicate_pages.push_back(std::exchange(pages[next], *twin));
  }
  std::erase_if(residency.snapshots, [&](const PlannedSnapshot& snapshot) {
    if (!snapshot.saved || residency.published_pages * kPageTokens < snapshot.at) return false;
    cache_.ReleaseSnapshot(*snapshot.saved, pages[snapshot.at / kPageTokens - 1], snapshot.is_branch);
    return true;
  });
}

void Scheduler::Finish(Sequence& sequence) {
  waiting_.erase(&sequence);
  std::erase(running_, &sequence);
  if (overdue_ == &sequence) overdue_ = nullptr;
  sequence.state = Sequence::State::kFinished;
  cache_.StopAwaiting(sequence.arrival);
  CountRequest(sequence.request, -1);
  blocked_by_ = Obstacle::kNone;
}

void Scheduler::Preempt(Sequence& sequence) {
  ++preemptions_;
  Requeue(sequence);
}

void Scheduler::Requeue(Sequence& sequence) {
  std::erase(running_, &sequence);
  if (overdue_ == &sequence) overdue_ = nullptr;
  sequence.state = Sequence::State::kWaiting;
  if (sequence.mask_timing != MaskTiming::kAwaited) waiting_.insert(&sequence);
  ReleaseIfDrained(sequence);
}

void Scheduler::ReleaseIfDrained(Sequence& sequence) {
  Residency& residency = sequence.residency;
  if (sequence.state == Sequence::State::kRunning || residency.rows_in_flight > 0) return;
  if (residency.resident()) {
    for (const PlannedSnapshot& snapshot : residency.snapshots) {
      if (snapshot.saved) cache_.ReleaseSnapshot(*snapshot.saved, /*last_page=*/std::nullopt);
    }
    if (sequence.state == Sequence::State::kFinished) {
      cache_.Release(residency.context_pages, sequence.turn.value_or(ReturnOdds::Turn()));
    } else {
      cache_.Release(residency.context_pages);
      cache_.Await(sequence.arrival, sequence.kv_salt, sequence.tokens);
    }
    cache_.Release(residency.duplicate_pages);
    cache_.Release(residency.packed_pages);
    free_slots_.push_back(residency.slot);
    residency = {};
    blocked_by_ = Obstacle::kNone;
  }
  if (sequence.state == Sequence::State::kFinished) sequences_.erase(sequences_.find(sequence.request.id));
  SFI_CHECK(!idle() || !cache_.holds_any_reference());
}

std::vector<RequestUpdate> Scheduler::TakeUpdates() { return std::exchange(updates_, {}); }

WorkerLoad Scheduler::load() const {
  return {.running = static_cast<int32_t>(running_.size()),
          .waiting = static_cast<int32_t>(waiting_.size()),
          .referenced_pages = cache_.referenced(),
          .preemptions = preemptions_};
}

}  // namespace sfi
