#include <algorithm>
#include <span>
#include <utility>

#include "worker/sched/scheduler.h"

namespace sfi {
namespace {

// A request is admitted only if everyone can then decode this many steps, so it is not preempted straight away.
constexpr int32_t kHeadroomSteps = 32;
// Running sparse for fewer tokens than this does not pay for the second prefill when the pool runs out.
constexpr int32_t kShortestSparseRun = 256;
// A snapshot for a shared prefix must spare later requests this many tokens.
constexpr int32_t kShortestSharedRun = 256;
constexpr int32_t kMostPassersTried = 8;
constexpr int32_t kMostCachedPassers = 8;

// The tokens that a prefix hit may cover. The rest are computed, since their queries make the first selection, or their
// logits are wanted.
std::span<const int32_t> Reusable(const Sequence& sequence) {
  const int32_t most = std::max(sequence.length() - kPromptQueries, 0);
  return std::span(sequence.tokens)
      .first(sequence.request.scores_prompt ? std::min(most, sequence.scored_tokens) : most);
}

// One for the conversation's next turn, and one before it if others share a prefix, such as a system prompt.
std::vector<PlannedSnapshot> PlanSnapshots(const Sequence& sequence, const PrefixHit& hit) {
  const int32_t cached = hit.num_pages() * kPageTokens;
  const int32_t branch = hit.branch_pages * kPageTokens;
  const int32_t end = static_cast<int32_t>(Reusable(sequence).size()) / kPageTokens * kPageTokens;
  std::vector<PlannedSnapshot> snapshots;
  if (branch >= cached + kShortestSharedRun && branch < end) snapshots.push_back({.at = branch, .is_branch = true});
  if (end > cached) snapshots.push_back({.at = end});
  return snapshots;
}

}  // namespace

// Gives the head of the queue a slot and the pages for its prefill. Null if it must wait and nobody may pass it.
Sequence* Scheduler::AdmitNext(int32_t longest_prefill) {
  Sequence& sequence = **waiting_.begin();
  if (free_slots_.empty()) return nullptr;
  if (HasEnoughOnItsWay())
    longest_prefill = std::min(longest_prefill, options_.limits.max_num_batched_tokens / kShortPromptRatio);
  if (Sequence* turn = AdmitCachedTurn(longest_prefill)) return turn;
  if (blocked_by_ == Obstacle::kPages) return AdmitPastBlockedHead(longest_prefill);
  if (blocked_by_ != Obstacle::kNone || sequence.residency.resident()) return nullptr;

  RunDenseIfCramped(sequence);
  PrefixHit hit = cache_.AcquirePrefix(sequence.kv_salt, Reusable(sequence));
  if (NextPageIsComing(sequence, hit)) {
    blocked_by_ = Obstacle::kComingPrefix;
  } else if (pages_short_ = PagesShortFor(sequence, hit); pages_short_ > 0) {
    blocked_by_ = Obstacle::kPages;
  }
  if (blocked_by_ != Obstacle::kNone || sequence.length() - hit.num_pages() * kPageTokens > longest_prefill) {
    cache_.Release(hit);
    return blocked_by_ == Obstacle::kPages ? AdmitPastBlockedHead(longest_prefill) : nullptr;
  }
  return Admit(sequence, std::move(hit));
}

// Whether the prompts that wait for transfers, or have had their chunk of this step, would fill a step. Another long
// one would only evict pages sooner than need be.
bool Scheduler::HasEnoughOnItsWay() const {
  int64_t tokens = 0;
  for (const Sequence* sequence : running_) {
    if (!IsReadyToPrefill(sequence)) tokens += sequence->residency.prefill_left();
  }
  return tokens >= options_.limits.max_num_batched_tokens;
}

// Once conversations outgrow the cache, the queue fills with long prompts that have lost their prefix. A turn that
// still has its own would wait behind them until it had lost that too. So a few such turns may pass each, if they leave
// it room.
Sequence* Scheduler::AdmitCachedTurn(int32_t longest_prefill) {
  Sequence& head = **waiting_.begin();
  const int32_t heads_prefill = head.length() - head.cached_when_queued;
  if (head.turn || head.times_passed == kMostCachedPassers || !IsWorthPassing(head, head.cached_when_queued))
    return nullptr;
  if (free_slots_.size() < 2 || blocked_by_ == Obstacle::kPages) return nullptr;
  const int32_t longest = std::min(longest_prefill, heads_prefill / kShortPromptRatio);
  const auto is_cached_turn = [longest](const Sequence* s) {
    return !s->turn && s->length() - s->cached_when_queued <= std::min(longest, s->cached_when_queued);
  };
  for (Sequence* next : waiting_) {
    if (next->tier != head.tier || next->rank != head.rank) break;
    if (!is_cached_turn(next)) continue;
    if (PagesShortFor(head, PrefixHit()) + next->PagesWantedAt(next->length() + kHeadroomSteps) > 0) break;
    PrefixHit hit = cache_.AcquirePrefix(next->kv_salt, Reusable(*next));
    next->cached_when_queued = hit.num_pages() * kPageTokens;
    if (is_cached_turn(next) && !NextPageIsComing(*next, hit)) {
      ++head.times_passed;
      RunDenseIfCramped(*next);
      return Admit(*next, std::move(hit));
    }
    cache_.Release(hit);
  }
  return nullptr;
}

// While the head waits for pages that an older request holds, other clients' first requests may use those that are
// free. That ends with the last older request, so the head cannot starve.
Sequence* Scheduler::AdmitPastBlockedHead(int32_t longest_prefill) {
  const Sequence& head = **waiting_.begin();
  if (open_requests_.size() < 2) return nullptr;
  if (std::ranges::none_of(running_, [&](const Sequence* s) { return s->arrival < head.arrival; })) return nullptr;
  int32_t tried = 0;
  for (Sequence* next : waiting_) {
    if (next->rank > 0 || next->tier > head.tier || ++tried > kMostPassersTried) break;
    if (next->request.client == head.request.client || next->residency.resident()) continue;
    // Judged without its cached prefix, since to look that up in every step would be slow.
    if (next->length() > longest_prefill || PagesShortFor(*next, PrefixHit()) > 0) continue;
    RunDenseIfCramped(*next);
    return Admit(*next, cache_.AcquirePrefix(next->kv_salt, Reusable(*next)));
  }
  return nullptr;
}

Sequence* Scheduler::Admit(Sequence& sequence, PrefixHit hit) {
  const int32_t hit_pages = hit.num_pages();
  const int32_t cached_tokens = hit_pages * kPageTokens;
  const bool saves_state = options_.prefix_caching && options_.limits.num_snapshots > 0;
  std::vector<PlannedSnapshot> snapshots = saves_state ? PlanSnapshots(sequence, hit) : std::vector<PlannedSnapshot>();
  if (!sequence.turn) {
    sequence.turn = cache_.BeginTurn(sequence.kv_salt, sequence.tokens);
    updates_.push_back({.id = sequence.request.id,
                        .cached_tokens = cached_tokens,
                        .host_cached_tokens = static_cast<int32_t>(hit.host_pages.size()) * kPageTokens});
  }
  cache_.StopAwaiting(sequence.arrival);
  sequence.residency = {.slot = free_slots_.back(),
                        .prefill_length = sequence.length(),
                        .context_pages = cache_.Restore(std::move(hit), free_slots_.back(), !snapshots.empty()),
                        .snapshots = std::move(snapshots),
                        .prefill_planned = cached_tokens,
                        .exact_length = cached_tokens,
                        .published_pages = hit_pages};
  free_slots_.pop_back();
  // A short prompt need not queue behind others' transfers.
  const bool is_short = cache_.ReserveCovers(sequence.PagesMissingAt(sequence.length()) + PagesForRowsToGrow());
  sequence.Grow(sequence.length(), [&] { return is_short ? cache_.Allocate() : cache_.AllocateForPrefill(); });
  sequence.state = Sequence::State::kRunning;
  waiting_.erase(&sequence);
  running_.insert(std::ranges::upper_bound(running_, &sequence, MoreImportant()), &sequence);
  return &sequence;
}

// A distant max_tokens alone does not make a request dense: most end long before it.
void Scheduler::RunDenseIfCramped(Sequence& sequence) const {
  Policy& policy = sequence.request.policy;
  const int64_t room = int64_t{options_.limits.num_pages - policy.PackedPages()} * kPageTokens;
  if (policy.Verifies() || room >= sequence.last_context()) return;
  if (room < sequence.length() + kShortestSparseRun || !policy.SelectsAt(static_cast<int32_t>(room))) {
    policy = policy.WithDenseDecode();
  }
}

// Whether a running prefill is about to publish the page that would extend `hit`. Waiting for it lets requests that
// arrive together compute their common prefix once.
bool Scheduler::NextPageIsComing(const Sequence& sequence, const PrefixHit& hit) const {
  if (options_.limits.num_snapshots > 0) return SnapshotIsComing(sequence, hit);
  const std::vector<int32_t>& pages = hit.pages;
  const int64_t begin = std::ssize(pages) * kPageTokens;
  const int64_t end = begin + kPageTokens;
  if (!options_.prefix_caching || !hit.host_pages.empty() || end > std::ssize(Reusable(sequence))) return false;
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    const Residency& theirs = other->residency;
    if (theirs.exact_length >= end || theirs.prefill_length < end) return false;
    const bool same_parent =
        pages.empty() ? other->kv_salt == sequence.kv_salt : theirs.context_pages[pages.size() - 1] == pages.back();
    return same_parent &&
           std::equal(sequence.tokens.begin() + begin, sequence.tokens.begin() + end, other->tokens.begin() + begin);
  });
}

// The same for a model whose hits end at snapshots.
bool Scheduler::SnapshotIsComing(const Sequence& sequence, const PrefixHit& hit) const {
  const std::span<const int32_t> reusable = Reusable(sequence);
  return std::ranges::any_of(running_, [&](const Sequence* other) {
    const Residency& theirs = other->residency;
    return other->kv_salt == sequence.kv_salt &&
           std::ranges::any_of(theirs.snapshots, [&](const PlannedSnapshot& snapshot) {
             const int32_t end = snapshot.at;
             const bool is_unsaved = theirs.prefill_planned <= end || (snapshot.saved && theirs.exact_length <= end);
             return is_unsaved && end > hit.num_pages() * kPageTokens && end <= std::ssize(reusable) &&
                    std::equal(reusable.begin(), reusable.begin() + end, other->tokens.begin());
           });
  });
}

// Zero or less if there is room for it.
int64_t Scheduler::PagesShortFor(const Sequence& sequence, const PrefixHit& hit) const {
  const int64_t on_device = std::ssize(hit.pages);
  if (running_.empty()) return sequence.PagesAt(sequence.length()) - on_device - cache_.available();

  // The others go on growing while this one prefills.
  const auto prefill_steps = static_cast<int32_t>(PrefillSteps(sequence, hit.num_pages() * kPageTokens));
  const auto pages_after = [this](const Sequence& grown, int32_t steps) {
    return grown.PagesWantedAt(std::min(grown.ContextToReserve() + steps, grown.last_context()));
  };
  int64_t wanted = pages_after(sequence, kHeadroomSteps) - on_device;
  for (const Sequence* other : running_) wanted += pages_after(*other, prefill_steps + kHeadroomSteps);
  return wanted - cache_.available();
}

// Drops selections, if that makes room for the head of the queue. No row may have been planned.
void Scheduler::ReclaimSurplusPages() {
  if (blocked_by_ != Obstacle::kPages) return;
  int64_t surplus = 0;
  for (const Sequence* sequence : running_) surplus += sequence->SurplusPages();
  if (surplus < pages_short_) return;
  for (auto last = running_.rbegin(); pages_short_ > 0; ++last) {
    const int32_t own = (*last)->SurplusPages();
    if (own > 0) DropSelection(**last);
    pages_short_ -= own;
  }
  blocked_by_ = Obstacle::kNone;
  budget_.has_spare_pages = false;
}

}  // namespace sfi
