#include <algorithm>
#include <utility>

#include "worker/sched/scheduler.h"

namespace sfi {
namespace {

constexpr int32_t kPoolPerReservePage = 16;

bool MayEndInFlight(const Sequence* sequence) { return sequence->length_bound() >= sequence->max_length(); }

}  // namespace

const StepPlan* Scheduler::Plan() {
  if (ShouldAwaitCommit()) return nullptr;
  plan_.starts.clear();
  plan_.context_pages.clear();
  plan_.packed_pages.clear();
  plan_.decode_slots.clear();
  plan_.decode_roles.clear();
  plan_.prefills.clear();
  plan_.masked_slots.clear();
  const WorkerLimits& limits = options_.limits;
  budget_ = {.tokens = limits.max_num_batched_tokens,
             .samples = std::max(limits.max_sampled_tokens, limits.max_num_seqs),
             .selector_tokens = limits.selector_tokens};
  ++steps_;

  RankAcrossClients();
  ReclaimSurplusPages();
  MakeWayForStarvedClient();
  const bool pages_suffice = ReserveDecodePages();
  const bool serves_overdue = overdue_ != nullptr;
  if (serves_overdue) PlanChunk(*overdue_);
  overdue_ = nullptr;
  PlanDecodes();
  LimitPrefillTime();
  PlanPrefills(/*may_admit=*/pages_suffice);
  // Never twice in a row, or a stream of prompts could starve the decode rows.
  if (serves_overdue) overdue_ = nullptr;
  // Only now is it known whether pages are short. If all rows await masks, no step will count the wait.
  const bool stands_still = rows_.empty() && uncommitted_.empty();
  if (MakeWayForStarvedClient(/*at_once=*/stands_still) && stands_still) return Plan();

  if (rows_.empty()) return nullptr;
  VerifyIfStepIsLong();
  // Results list the decode rows first.
  if (serves_overdue) std::rotate(rows_.begin(), rows_.begin() + 1, rows_.begin() + 1 + std::ssize(plan_.decode_slots));
  for (const Row& row : rows_) {
    if (row.prefill_end == 0) plan_.decode_roles.push_back(row.role);
    if (row.masked()) plan_.masked_slots.push_back(row.sequence->residency.slot);
  }
  // Enough for one selection, and for the rows to grow during a long transfer.
  const int32_t reserve = options_.max_packed_pages + 2 * PagesForRowsToGrow();
  cache_.FillReserve(std::min(reserve, limits.num_pages / kPoolPerReservePage));
  plan_.transfers = cache_.transfers().Take();
  plan_.state_copies = cache_.TakeStateCopies();
  const StepLoad load = LoadOfPlan();
  uncommitted_.push_back({std::exchange(rows_, {}), load, cache_.transfers().IsPending(plan_.awaited_transfers)});
  return &plan_;
}

// Fills decodable_ with the sequences that have the pages for another row. False if any must wait for pages.
bool Scheduler::ReserveDecodePages() {
  decodable_.clear();
  bool pages_suffice = true;
  // Preemption shortens running_ from the back, and never removes a sequence that this loop has passed.
  for (size_t i = 0; i < running_.size();) {
    Sequence& sequence = *running_[i++];
    if (sequence.residency.prefilling() || MayEndInFlight(&sequence) || sequence.awaits_mask()) continue;
    const int32_t context = sequence.ContextToReserve();
    if (sequence.PagesAt(context) + std::ssize(sequence.residency.duplicate_pages) > options_.limits.num_pages) {
      // It has grown into the room of its duplicates or its packed pages. A slot's policy is fixed, so it starts again.
      Policy& policy = sequence.request.policy;
      if (sequence.PagesAt(context) > options_.limits.num_pages) policy = policy.WithDenseDecode();
      Preempt(sequence);
      --i;
      continue;
    }
    if (const int32_t missing = sequence.PagesMissingAt(context); missing > 0) {
      // Once one sequence waits for pages, less important ones may not take them.
      pages_suffice = pages_suffice && MakeRoom(sequence, missing);
      if (!pages_suffice) continue;
      Grow(sequence, context);
    }
    decodable_.push_back(&sequence);
  }
  return pages_suffice;
}

// Drops selections, and then preempts less important sequences, until `pages` are available. False if `sequence` must
// wait: because pages are about to come back, or because it is the least important itself, and loses less by waiting
// than by being preempted.
bool Scheduler::MakeRoom(const Sequence& sequence, int32_t pages) {
  while (cache_.available() < pages) {
    if (DropASelection()) continue;
    if (draining() || running_.back() == &sequence || std::ranges::any_of(running_, MayEndInFlight)) return false;
    Preempt(*running_.back());
  }
  return true;
}

void Scheduler::Grow(Sequence& sequence, int32_t context) {
  sequence.Grow(context, [this] { return AllocateForThisStep(); });
}

int32_t Scheduler::AllocateForThisStep() {
  const int32_t page = cache_.Allocate();
  AwaitTransfers({&page, 1});
  return page;
}

void Scheduler::AwaitTransfers(std::span<const int32_t> pages) {
  plan_.awaited_transfers = std::max(plan_.awaited_transfers, cache_.transfers().AwaitedBy(pages));
}

void Scheduler::PlanDecodes() {
  // Those that sat out longest go first, so rows take turns when they do not all fit. Mostly none has sat out.
  const auto last_step = [](const Sequence* sequence) { return sequence->residency.last_step; };
  if (!std::ranges::is_sorted(decodable_, {}, last_step)) std::ranges::stable_sort(decodable_, {}, last_step);

  // Each has room to verify its drafts, since it may have to.
  std::erase_if(decodable_, [this](const Sequence* sequence) {
    const int32_t tokens = sequence->num_drafts() + 1;
    const int64_t selector_tokens = sequence->SelectorTokensAt(sequence->ContextToReserve());
    if (tokens > std::min(budget_.tokens, budget_.samples) || selector_tokens > budget_.selector_tokens) return true;
    budget_.tokens -= tokens;
    budget_.samples -= tokens;
    budget_.selector_tokens -= selector_tokens;
    return false;
  });
  std::vector<Offer> offers = Speculate();
  for (size_t i = 0; i < offers.size(); ++i) {
    Sequence& sequence = *decodable_[i];
    Row row{.sequence = &sequence, .role = Accept(sequence, offers[i]), .guesses = std::move(offers[i].guesses)};
    row.max_tokens = row.role.mode == DecodeMode::kDraft ? 0 : row.role.NumTokens();
    if (offers[i].selection_scale > 0) GrantSelection(row, offers[i].selection_scale);
    plan_.decode_slots.push_back(sequence.residency.slot);
    AddRow(std::move(row));
  }
}

void Scheduler::AddRow(Row row) {
  Sequence& sequence = *row.sequence;
  sequence.SendSlotChanges(plan_);
  ++sequence.residency.rows_in_flight;
  sequence.residency.tokens_in_flight += row.max_tokens;
  sequence.residency.last_step = steps_;
  rows_.push_back(std::move(row));
}

}  // namespace sfi
