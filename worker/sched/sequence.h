#pragma once

#include <cstdint>
#include <optional>
#include <tuple>
#include <vector>

#include "common/generation.h"
#include "worker/sched/draft_length.h"
#include "worker/step/step_plan.h"

namespace sfi {

// What a sequence holds from its admission until its last submitted step has been committed.
struct Residency {
  int32_t slot = 0;
  int32_t prefill_length = 0;
  std::vector<int32_t> context_pages;
  std::vector<int32_t> packed_pages;

  // What has been planned.
  bool started = false;  // the Executor has been sent the SlotStart
  int32_t sent_context_pages = 0;
  int32_t sent_packed_pages = 0;
  int32_t prefill_planned = 0;
  int32_t rows_in_flight = 0;
  int32_t tokens_in_flight = 0;  // the most that those rows can return
  int32_t drafts = 0;            // draft rows since the last verify row
  int64_t last_step = 0;         // the latest step with a row of this sequence

  // What has been committed.
  int32_t exact_length = 0;         // positions whose KV is what a prefill would give
  bool exact = true;                // false from the first fast step on, or after logits that were not finite
  int32_t published_pages = 0;      // leading context pages that are in the prefix index
  int32_t draft_tokens_read = 0;    // by the draft rows since the last verify row
  std::vector<int32_t> unverified;  // their tokens

  int32_t held_pages() const { return static_cast<int32_t>(context_pages.size() + packed_pages.size()); }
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
  int32_t PackedPagesAt(int32_t context) const {
    return request.policy.SelectsAt(context) ? request.policy.PackedPages() : 0;
  }
  int32_t PagesAt(int32_t context) const { return PagesFor(context) + PackedPagesAt(context); }

  // What its next decode row should do.
  DecodeRole NextRole() const;
  // The longest context that this row can see. A draft also reserves for its verify row, which sees one token more.
  int32_t ContextToReserve(const DecodeRole& role) const {
    return length_bound() + residency.drafts + (role.gear == Gear::kDraft ? 1 : 0);
  }

  // Takes the next output token, and says whether it ends the request.
  std::optional<FinishReason> Append(int32_t token);
  // Adds to `plan` what the Executor has not yet been told about the slot.
  void SendSlotChanges(StepPlan& plan);

  TokenRequest request;         // without its prompt, and with the policy that it really runs under
  std::vector<int32_t> tokens;  // the prompt, then the output so far
  int32_t prompt_length;
  int64_t arrival;
  int64_t arrival_step = 0;
  // Its importance, lower first. With one client these are its priority and zero; see Scheduler::RankAcrossClients.
  int32_t tier;
  int32_t rank = 0;
  State state = State::kWaiting;
  bool ever_admitted = false;
  DraftLength draft_length;
  Residency residency;  // outlasts kRunning while it has rows in flight
};

struct MoreImportant {
  bool operator()(const Sequence* a, const Sequence* b) const {
    return std::tie(a->tier, a->rank, a->arrival) < std::tie(b->tier, b->rank, b->arrival);
  }
};

}  // namespace sfi
