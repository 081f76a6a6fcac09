#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/generation.h"
#include "kernels/common/sparse_prefill.h"
#include "worker/kv/return_odds.h"
#include "worker/sched/drafter.h"
#include "worker/step/step_plan.h"

namespace sfi {

// A page boundary at which a prefill pauses, so that the slot's state can be saved for later requests.
struct PlannedSnapshot {
  int32_t at = 0;
  bool is_branch = false;        // the prompt leaves a cached text there
  std::optional<int32_t> saved;  // which snapshot
};

// What a sequence holds from its admission until its last submitted step has been committed.
struct Residency {
  int32_t slot = 0;
  int32_t prefill_length = 0;
  std::vector<int32_t> context_pages;
  std::vector<int32_t> packed_pages;
  // Pages that the slot still reads, and whose places in context_pages their indexed twins have taken.
  std::vector<int32_t> duplicate_pages;
  std::vector<PlannedSnapshot> snapshots;  // ascending; each leaves once it is offered to the prefix index

  // What has been planned.
  bool started = false;  // the Executor has been sent the SlotStart
  int32_t sent_context_pages = 0;
  int32_t sent_packed_pages = 0;
  int32_t prefill_planned = 0;
  int32_t rows_in_flight = 0;
  int32_t tokens_in_flight = 0;  // the most that those rows can return
  int64_t last_step = 0;         // the latest step with a row of this sequence

  // What has been committed.
  int32_t exact_length = 0;        // positions whose KV is what its own prefill would give
  bool exact = true;               // false from the first fast step on, or after logits that were not finite
  double last_token_seconds = 0;   // on the scheduler's clock
  int32_t published_pages = 0;     // leading context pages that are in the prefix index
  std::optional<Drafter> drafter;  // under a policy that verifies, once its prefill has been planned

  bool resident() const { return prefill_length > 0; }
  int32_t prefill_left() const { return prefill_length - prefill_planned; }
  bool prefilling() const { return prefill_left() > 0; }
};

// A request inside the scheduler.
struct Sequence {
  enum class State { kWaiting, kRunning, kFinished };

  Sequence(TokenRequest accepted, int64_t arrival_order);

  int32_t length() const { return static_cast<int32_t>(tokens.size()); }
  int32_t max_length() const { return prompt_length + request.max_tokens; }
  // The longest context that a step will see: the last token is never forwarded.
  int32_t last_context() const { return max_length() - 1; }
  // The length once every submitted row has returned all that it can.
  int32_t length_bound() const { return length() + residency.tokens_in_flight; }
  int32_t num_drafts() const { return residency.drafter ? residency.drafter->num_drafts() : 0; }
  // The longest context that its next row can see, unless that takes more drafts.
  int32_t ContextToReserve() const { return length_bound() + num_drafts(); }

  SparseBlocks SparseIn(int32_t begin, int32_t end) const {
    return SparseBlocksOf(request.policy, prompt_length, begin, end);
  }

  // The packed pages that the request must have at this context. Under a policy that verifies that is none, since it
  // can decode densely.
  int32_t PackedPagesAt(int32_t context) const {
    return request.policy.PrefillSelectsAt(context) ? request.policy.PackedPages() : 0;
  }
  // The scratch that its row takes if it selects by itself. Whether it does is decided on the device, so the plan
  // assumes that it will.
  int64_t SelectorTokensAt(int32_t context) const {
    return request.policy.PrefillSelectsAt(context) ? RoundUp(context, kPageTokens) : 0;
  }
  int32_t PagesAt(int32_t context) const { return PagesFor(context) + PackedPagesAt(context); }
  // The packed pages that it keeps even while other requests wait. Under a policy that verifies, those are the pages of
  // the smallest selection, if they are few beside its context.
  int32_t PackedPagesWantedAt(int32_t context) const;
  int32_t SurplusPages() const;
  // The further pages that it needs to reach `context`. PagesWantedAt adds those for a selection.
  int32_t PagesMissingAt(int32_t context) const;
  int32_t PagesWantedAt(int32_t context) const;

  // Whether its next row would have no mask.
  bool awaits_mask() const {
    return mask_timing == MaskTiming::kAwaited || (mask_timing == MaskTiming::kReady && residency.tokens_in_flight > 0);
  }

  // Takes the pages that it lacks to reach `context`.
  void Grow(int32_t context, absl::FunctionRef<int32_t()> allocate);
  // Returns the drafter. The first call creates it, and indexes the whole text for copied drafts.
  Drafter& StartDrafter();
  // Takes the next output token, and says whether it ends the request.
  std::optional<FinishReason> Append(int32_t token);
  // Adds to `plan` what the Executor has not yet been told about the slot.
  void SendSlotChanges(StepPlan& plan);

  TokenRequest request;         // without its prompt, and with the policy that it really runs under
  std::string kv_salt;          // see KvSalt
  std::vector<int32_t> tokens;  // the prompt, then the output so far
  int32_t prompt_length;
  int64_t arrival;
  int64_t arrival_step = 0;
  double arrival_seconds = 0;
  int32_t cached_when_queued = 0;  // tokens, as last looked up
  int32_t scored_tokens = 0;       // if it scores its prompt: the leading tokens whose logits have been reported
  int32_t times_passed = 0;        // by cached turns, while it was the head of the queue
  // Tier and rank give its importance, lower first. With one client they are its priority and zero. See
  // Scheduler::RankAcrossClients.
  int32_t tier;
  int32_t rank = 0;
  // set for a late choice of a request with a large `n`, whose earlier choices could fill half the slots
  bool surplus = false;
  State state = State::kWaiting;
  MaskTiming mask_timing = MaskTiming::kInStep;
  std::optional<ReturnOdds::Turn> turn;  // from its first admission on
  Residency residency;                   // outlasts kRunning while it has rows in flight
};

struct MoreImportant {
  bool operator()(const Sequence* a, const Sequence* b) const {
    return std::tie(a->tier, a->rank, a->arrival) < std::tie(b->tier, b->rank, b->arrival);
  }
};

}  // namespace sfi
