#include <algorithm>
#include <functional>
#include <utility>

#include "worker/sched/scheduler.h"

namespace sfi {
namespace {

bool Speculates(const DecodeRole& role) {
  return role.mode == DecodeMode::kDraft || !role.drafts.empty() || role.selection;
}

}  // namespace

// Pages that drafts and selections may take without making any request wait for its next one.
int32_t Scheduler::SparePages() const {
  const int32_t spare = cache_.available() - PagesForRowsToGrow();
  return budget_.has_spare_pages ? spare : std::min(spare, 0);
}

Situation Scheduler::SituationOf(const Sequence& sequence, int32_t rows) const {
  const Policy& policy = sequence.request.policy;
  const Residency& residency = sequence.residency;
  const int32_t tokens_left = sequence.max_length() - sequence.length();
  Situation situation{.context = sequence.length(),
                      .tokens_left = tokens_left,
                      .rows = rows,
                      .most_drafts = std::min({policy.max_drafts, options_.limits.max_drafts, tokens_left - 1}),
                      .resting = backoff_.resting(),
                      .probing = backoff_.probing()};
  const int32_t spare = SparePages();
  if (spare < 0) {
    const auto held = static_cast<int32_t>(residency.context_pages.size());
    situation.most_drafts = std::min(situation.most_drafts, held * kPageTokens - sequence.length());
  }
  for (int32_t scale = 1; scale <= kMaxSelectionScale; scale *= 2) {
    const int32_t pages = policy.WithSelected(scale * policy.selected).PackedPages();
    const int64_t missing = pages - std::ssize(residency.packed_pages);
    // A larger selection must leave as much to the others, and is a luxury while a request waits for pages.
    const int64_t needed = scale == 1 ? missing : missing * std::ssize(running_);
    if (pages > options_.max_packed_pages) break;
    if (missing > 0 && (needed > spare || (scale > 1 && blocked_by_ == Obstacle::kPages))) break;
    situation.largest_scale = scale;
  }
  return situation;
}

// With rows in flight, this is the offer of the step before.
Offer Scheduler::OfferOf(Sequence& sequence, int32_t rows) const {
  const TokenRequest& request = sequence.request;
  // A draft could stand where the forced token breaks the grammar, and what follows it would then have no mask.
  const bool awaits_forced =
      !request.grammar.empty() && sequence.length() - sequence.prompt_length < std::ssize(request.forced_tokens);
  if (!request.policy.Verifies()) return {.mode = DecodeMode::kTriggered};
  Drafter& drafter = sequence.StartDrafter();
  if (sequence.mask_timing != MaskTiming::kInStep) return {};  // only its next token has a mask
  if (awaits_forced || sequence.length() < sequence.residency.prefill_length + 1) return {};
  std::vector<DictatedToken> dictated;
  if (!request.grammar.empty() && options_.dictate) dictated = options_.dictate(request.id, drafter.DraftTokens());
  return MakeOffer(drafter, request.policy, SituationOf(sequence, rows), dictated, costs_);
}

// Cuts the offers' guesses to those that pay for their place in the step, at most `spare` in all. Returns the gain of
// the whole step over a plain one.
double Scheduler::GrantGuesses(std::span<Offer> offers, int32_t tokens, int32_t spare) const {
  std::vector<std::pair<double, Offer*>> bids;
  double gain = 0;
  for (Offer& offer : offers) {
    gain += offer.gain;
    for (const double own : offer.guess_gains) bids.emplace_back(own, &offer);
  }
  std::ranges::stable_sort(bids, std::greater(), [](const auto& bid) { return bid.first; });
  double sum = costs_.Products(tokens) - (tokens > std::ssize(offers) ? 0 : costs_.Widening());
  double best = 0;
  int32_t granted = 0;
  for (int32_t count = 1; count <= std::min<int64_t>(spare, std::ssize(bids)); ++count) {
    sum += bids[count - 1].first;
    if (const double net = sum - costs_.Products(tokens + count); net > best) {
      best = net;
      granted = count;
    }
  }
  for (const auto& [own, offer] : std::span(bids).subspan(granted)) offer->guesses.pop_back();
  return gain + best;
}

// A step that drafts can be planned only once the one before it is committed, and the device idles meanwhile.
bool Scheduler::ShouldAwaitCommit() {
  if (uncommitted_.empty()) return false;
  if (std::ranges::any_of(uncommitted_.back().rows, Speculates, &Row::role)) return true;
  const auto decodes = [](const Sequence* sequence) { return !sequence->residency.prefilling(); };
  const auto rows = static_cast<int32_t>(std::ranges::count_if(running_, decodes));
  std::vector<Offer> offers;
  for (Sequence* sequence : running_) {
    if (!decodes(sequence)) continue;
    if (sequence->num_drafts() > 0) return true;
    offers.push_back(OfferOf(*sequence, rows));
  }
  return GrantGuesses(offers, rows, options_.limits.max_num_batched_tokens - rows) > costs_.Awaiting();
}

// One for each of decodable_, which has its pages and its share of the budget for a row that verifies its drafts. With
// a step in flight, or too little to gain, that is all that they offer.
std::vector<Offer> Scheduler::Speculate() {
  const auto rows = static_cast<int32_t>(decodable_.size());
  const auto plain_offers = [this] {
    std::vector<Offer> offers;
    offers.reserve(decodable_.size());
    for (const Sequence* sequence : decodable_) {
      offers.push_back({.mode = sequence->request.policy.Verifies() ? DecodeMode::kVerify : DecodeMode::kTriggered});
    }
    return offers;
  };
  if (!uncommitted_.empty()) return plain_offers();

  const auto prefills = [](const Sequence* sequence) { return sequence->residency.prefilling(); };
  const bool shared = !waiting_.empty() || std::ranges::any_of(running_, prefills);
  int32_t spare = std::min(budget_.samples, budget_.tokens - (shared ? options_.limits.max_num_batched_tokens / 2 : 0));
  std::vector<Offer> offers;
  offers.reserve(rows);
  int32_t tokens = 0;
  bool has_drafts = false;
  for (Sequence* sequence : decodable_) {
    Offer& offer = offers.emplace_back(OfferOf(*sequence, rows));
    // A draft row's choice needs a place in the verify that follows.
    if (offer.mode == DecodeMode::kDraft && spare <= 0) offer = {};
    spare -= offer.mode == DecodeMode::kDraft ? 1 : 0;
    tokens += offer.mode == DecodeMode::kDraft ? 1 : sequence->num_drafts() + 1;
    has_drafts = has_drafts || sequence->num_drafts() > 0;
  }
  const double gain = GrantGuesses(offers, tokens, spare);
  return has_drafts || gain > costs_.Awaiting() ? offers : plain_offers();
}

// Takes the pages and the budget for what the offer adds to a plain row.
DecodeRole Scheduler::Accept(Sequence& sequence, const Offer& offer) {
  if (offer.mode == DecodeMode::kTriggered) return {};
  DecodeRole role = sequence.StartDrafter().Role(offer.mode, offer.guesses);
  const auto guesses = static_cast<int32_t>(offer.guesses.size());
  budget_.tokens -= guesses;
  budget_.samples -= guesses;
  Grow(sequence, sequence.ContextToReserve() + guesses + (offer.mode == DecodeMode::kDraft ? 1 : 0));
  return role;
}

// Earlier rows may have taken what this one's offer counted on.
void Scheduler::GrantSelection(Row& row, int32_t scale) {
  Sequence& sequence = *row.sequence;
  std::vector<int32_t>& pages = sequence.residency.packed_pages;
  const Policy sized = sequence.request.policy.WithSelected(scale * sequence.request.policy.selected);
  const int64_t missing = sized.PackedPages() - std::ssize(pages);
  const int32_t selector_tokens = RoundUp(sequence.length(), kPageTokens);
  if (missing > std::max(SparePages(), 0) || selector_tokens > budget_.selector_tokens) return;
  const bool would_wait =
      !cache_.transfers().idle() && !cache_.ReserveCovers(static_cast<int32_t>(missing) + PagesForRowsToGrow());
  if (missing > 0 && would_wait) return;
  budget_.selector_tokens -= selector_tokens;
  while (std::ssize(pages) < sized.PackedPages()) pages.push_back(AllocateForThisStep());
  row.role.selection = {sized.selected, sequence.StartDrafter().has_selection()};
}

void Scheduler::DropSelection(Sequence& sequence) {
  cache_.Release(std::exchange(sequence.residency.packed_pages, {}));
  sequence.residency.sent_packed_pages = 0;
  sequence.StartDrafter().DropSelection();
}

// Gives back one request's packed pages, which cost only speed to lose. False if none has any.
bool Scheduler::DropASelection() {
  const auto found = std::find_if(running_.rbegin(), running_.rend(), [](const Sequence* sequence) {
    return sequence->request.policy.Verifies() && !sequence->residency.packed_pages.empty();
  });
  if (found == running_.rend()) return false;
  DropSelection(**found);
  return true;
}

// In a long step a dense row adds little, and a draft would hold its stream up for the whole of the next one.
void Scheduler::VerifyIfStepIsLong() {
  if (plan_.prefills.empty()) return;
  const double seconds = costs_.Seconds(LoadOfPlan());
  const bool goes_on = std::ranges::any_of(running_, [](const Sequence* s) { return s->residency.prefilling(); });
  const double next_seconds = goes_on ? seconds : 0;
  for (Row& row : rows_) {
    Sequence& sequence = *row.sequence;
    if (!Speculates(row.role) || sequence.request.policy.always_draft) continue;
    if (3 * next_seconds > options_.longest_step_seconds) row.role.selection.reset();
    if (row.role.mode != DecodeMode::kDraft) continue;
    const double waited = seconds_ - sequence.residency.last_token_seconds;
    if (waited + seconds + next_seconds <= options_.longest_step_seconds) continue;
    row.role = sequence.StartDrafter().Role(DecodeMode::kVerify, row.guesses);
    row.max_tokens = row.role.NumTokens();
    sequence.residency.tokens_in_flight += row.max_tokens;
  }
}

StepLoad Scheduler::LoadOfPlan() const {
  StepLoad load{.awaited = uncommitted_.empty()};
  for (const Row& row : rows_) {
    const Sequence& sequence = *row.sequence;
    if (row.prefill_end > 0) {
      load.AddPrefill(row.prefill_begin, row.prefill_end, sequence.SparseIn(row.prefill_begin, row.prefill_end));
      continue;
    }
    const Policy& policy = sequence.request.policy;
    const std::optional<Drafter>& drafter = sequence.residency.drafter;
    if (row.role.mode == DecodeMode::kDraft && drafter) {
      load.AddDecode(SparseContext(policy, drafter->selection_scale(), drafter->selection_age()), row.role.NumTokens(),
                     false);
    } else if (row.role.mode == DecodeMode::kTriggered && policy.SelectsAt(sequence.length())) {
      load.AddDecode(SparseContext(policy, 1, 0), 1, false);  // Commit adds what a refresh takes
    } else {
      load.AddDecode(sequence.length(), row.role.NumTokens(), true);
    }
    if (row.role.selection) load.selecting_context += sequence.length();
  }
  return load;
}

}  // namespace sfi
