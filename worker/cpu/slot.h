#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/step/step_plan.h"

namespace sfi {

// What the CPU executor keeps of a request from step to step.
struct Slot {
  // Ends a draft row, whose token `length` already counts.
  void Draft(std::span<const float> logits);
  // Ends any other row that samples, and leaves `length` after the last draft that stands. `logits` are
  // [drafts + 1][vocabulary], and `first` says how the row attended. `masks` are one for each, or null. No tokens if it
  // met logits that are not finite.
  std::vector<OutputToken> Sample(std::span<const float> logits, const OutputToken& first, const uint32_t* masks);

  SlotStart request;         // its tokens grow as they are sampled; rejected drafts stay until they are overwritten
  int32_t given_tokens = 0;  // that came with the SlotStart, and are never overwritten
  int32_t length = 0;        // tokens forwarded
  int32_t selected_at = 0;   // see DecideStep
  int32_t drafts = 0;        // since the last verify row
  DraftChoices draft_choices{};
  std::vector<int32_t> context_pages;
  std::vector<int32_t> packed_pages;
};

}  // namespace sfi
