#include <algorithm>
#include <functional>
#include <ranges>

#include "worker/sched/scheduler.h"

namespace sfi {

bool Scheduler::IsAnyDecoding() const {
  return !std::ranges::all_of(running_, [](const Sequence* s) { return s->residency.prefilling(); });
}

// About how many steps its prefill would take from `begin` on, as things are.
double Scheduler::PrefillSteps(const Sequence& sequence, int32_t begin) const {
  constexpr double kPrefillShare = 0.75;  // of a step's time
  const int32_t end = sequence.length();
  const double seconds = costs_.Prefill(begin, end, sequence.SparseIn(begin, end));
  const double tokens = end - begin;
  const double by_time = IsAnyDecoding() ? seconds / (kPrefillShare * options_.longest_step_seconds) : 0;
  return std::max(tokens / options_.limits.max_num_batched_tokens, std::min(by_time, tokens / options_.least_prefill));
}

// However long the decode rows take, prompts get half as long as a step should.
void Scheduler::LimitPrefillTime() {
  const auto prefills = [](const Sequence* s) { return s->residency.prefilling(); };
  if (!IsAnyDecoding() || (waiting_.empty() && std::ranges::none_of(running_, prefills))) return;
  const double longest = options_.longest_step_seconds;
  StepLoad load = LoadOfPlan();
  // In a long step, draft rows verify instead.
  for (const Row& row : rows_) {
    if (row.role.mode == DecodeMode::kDraft) load.dense_context += row.sequence->length();
  }
  budget_.prefill_seconds = std::max(longest - costs_.Seconds(load), longest / 2);
  budget_.untimed_tokens = options_.least_prefill;
}

// Whether it has a chunk to compute, has none in this step yet, and no transfer holds the pages that it could use.
bool Scheduler::IsReadyToPrefill(const Sequence* sequence) const {
  const Residency& residency = sequence->residency;
  if (!residency.prefilling() || residency.last_step == steps_) return false;
  const int32_t end =
      residency.prefill_planned + std::min(residency.prefill_left(), options_.limits.max_num_batched_tokens);
  const TransferQueue& transfers = cache_.transfers();
  return transfers.AwaitedBy(std::span(residency.context_pages).first(PagesFor(end))) == 0 &&
         transfers.AwaitedBy(residency.packed_pages) == 0;
}

// Spends the rest of the step on prompts, running or waiting, in order of importance.
void Scheduler::PlanPrefills(bool may_admit) {
  while (AffordableTokens() > 0) {
    const auto found = std::ranges::find_if(running_, std::bind_front(&Scheduler::IsReadyToPrefill, this));
    Sequence* next = found == running_.end() ? nullptr : *found;
    if (may_admit && !waiting_.empty() && (next == nullptr || MoreImportant()(*waiting_.begin(), next))) {
      if (Sequence* admitted = AdmitNext()) next = admitted;
    }
    if (next == nullptr) break;
    if (!IsReadyToPrefill(next)) continue;
    const Residency& residency = next->residency;
    // Another client's short prompt should not wait for even one step.
    if (IsWorthPassing(*next, residency.prefill_planned) ||
        (open_requests_.size() > 1 && residency.prefill_left() > LongestChunk(*next))) {
      LetShortPromptsPass(*next, may_admit);
    }
    if (!PlanChunk(*next)) break;
  }
  if (!rows_.empty() || !uncommitted_.empty()) return;
  // The device has nothing else to do, so the step itself waits for the pages.
  const auto first = std::ranges::find_if(running_, [](const Sequence* s) { return s->residency.prefilling(); });
  if (first != running_.end()) PlanChunk(**first);
}

// Gives up to half of what is left of the step to far shorter prefills of the leader's tier.
void Scheduler::LetShortPromptsPass(const Sequence& leader, bool may_admit) {
  const int32_t longest = leader.residency.prefill_left() / kShortPromptRatio;
  const auto is_short = [&](const Sequence* s) {
    return s->tier <= leader.tier && s->residency.prefill_left() <= longest && IsReadyToPrefill(s);
  };
  const int32_t kept_tokens = budget_.tokens - budget_.tokens / 2;
  const int32_t kept_untimed = budget_.untimed_tokens - budget_.untimed_tokens / 2;
  const double kept_seconds = budget_.prefill_seconds /= 2;
  budget_.tokens -= kept_tokens;
  budget_.untimed_tokens -= kept_untimed;
  while (AffordableTokens() > 0) {
    const auto found = std::ranges::find_if(running_, is_short);
    Sequence* next = found == running_.end() ? nullptr : *found;
    if (next == nullptr && may_admit && !waiting_.empty() && (*waiting_.begin())->tier <= leader.tier) {
      next = AdmitNext(longest);
    }
    if (next == nullptr || (IsReadyToPrefill(next) && !PlanChunk(*next))) break;
  }
  budget_.tokens += kept_tokens;
  budget_.untimed_tokens = std::max(budget_.untimed_tokens, 0) + kept_untimed;
  budget_.prefill_seconds = std::max(budget_.prefill_seconds, 0.0) + kept_seconds;
}

// The longest chunk of `sequence`, or else of a new prompt, that the step has room and time for. The time goes in
// multiples of a quarter of least_prefill, since a sliver would read the whole context for a few tokens.
int32_t Scheduler::AffordableTokens(const Sequence* sequence) const {
  const int32_t begin = sequence != nullptr ? sequence->residency.prefill_planned : 0;
  const auto sparse_until = [&](int32_t end) {
    return sequence != nullptr ? sequence->SparseIn(begin, end) : SparseBlocks();
  };
  const bool is_sparse = sparse_until(begin + budget_.tokens).count() > 0;
  const int32_t unit = RoundUp(CeilDiv(options_.least_prefill, 4), is_sparse ? kQueryBlockTokens : 1);
  const auto counts = std::views::iota(1, CeilDiv(budget_.tokens, unit) + 1);
  const auto fits = [&](int32_t units) {
    const int32_t end = begin + units * unit;
    return costs_.Prefill(begin, end, sparse_until(end)) <= budget_.prefill_seconds;
  };
  const auto timed = static_cast<int32_t>(std::ranges::partition_point(counts, fits) - counts.begin()) * unit;
  return std::min(budget_.tokens, std::max(timed, budget_.untimed_tokens));
}

int32_t Scheduler::LongestChunk(const Sequence& sequence) const {
  const int32_t tokens = AffordableTokens(&sequence);
  // A query block that is cut in two runs dense.
  const int32_t begin = sequence.residency.prefill_planned;
  const int32_t cut = (begin + tokens) / kQueryBlockTokens * kQueryBlockTokens;
  if (cut > begin && sequence.SparseIn(cut, cut + kQueryBlockTokens).count() > 0) return cut - begin;
  return sequence.request.scores_prompt ? std::min(tokens, budget_.samples) : tokens;
}

// Plans as much of a prefill as fits. True if it reached its end or a snapshot, so that others may follow.
bool Scheduler::PlanChunk(Sequence& sequence) {
  Residency& residency = sequence.residency;
  const int32_t begin = residency.prefill_planned;
  const int32_t remaining = residency.prefill_left();
  const int64_t selector_tokens = sequence.SelectorTokensAt(residency.prefill_length);
  const bool scores = sequence.request.scores_prompt;
  const int32_t affordable = LongestChunk(sequence);
  if (affordable == 0) {
    if (scores && budget_.samples == 0) overdue_ = &sequence;
    return false;
  }
  const auto pause = std::ranges::upper_bound(residency.snapshots, begin, {}, &PlannedSnapshot::at);
  const int32_t most = pause != residency.snapshots.end() ? std::min(affordable, pause->at - begin) : affordable;
  const bool last = remaining <= most && budget_.samples > 0 && selector_tokens <= budget_.selector_tokens;
  // The first selection needs the last prompt queries together in one chunk.
  const int32_t held_back = selector_tokens > 0 ? kPromptQueries : 1;
  const int32_t size = last ? remaining : std::min(most, remaining - held_back);
  if (size == 0) {
    overdue_ = &sequence;
    return false;
  }
  for (PlannedSnapshot& snapshot : residency.snapshots) {
    if (snapshot.at == begin) snapshot.saved = cache_.SaveState(residency.slot);
  }
  budget_.tokens -= size;
  budget_.untimed_tokens -= size;
  budget_.prefill_seconds -= costs_.Prefill(begin, begin + size, sequence.SparseIn(begin, begin + size));
  budget_.samples -= scores ? size : static_cast<int32_t>(last);
  if (last) budget_.selector_tokens -= selector_tokens;
  residency.prefill_planned += size;
  AwaitTransfers(std::span(residency.context_pages).first(PagesFor(residency.prefill_planned)));
  AwaitTransfers(residency.packed_pages);
  plan_.prefills.push_back({.slot = residency.slot, .begin = begin, .end = residency.prefill_planned});
  AddRow({.sequence = &sequence,
          .max_tokens = last ? 1 : 0,
          .prefill_begin = begin,
          .prefill_end = residency.prefill_planned});
  return last || (pause != residency.snapshots.end() && pause->at == residency.prefill_planned);
}

}  // namespace sfi
