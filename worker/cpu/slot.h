#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "worker/cpu/layer_budgets.h"
#include "worker/step/step_plan.h"

namespace sfi {

// What the CPU executor keeps of a request from step to step.
struct Slot {
  // Puts a row's drafts after token `length`, in the places that are not forced.
  void PlaceDrafts(std::span<const int32_t> drafts);
  // Ends a draft row. `logits` are [the role's tokens][vocabulary].
  std::vector<Choice> Draft(std::span<const float> logits, const DecodeRole& role) const;
  // Ends any other row that samples, whose first token `length` already counts, and leaves `length` after the last
  // draft that stands. `logits` are [drafts + 1][vocabulary], and `first` says how the row attended. `masks` are one
  // for each, or null. No tokens if it met logits that are not finite.
  std::vector<OutputToken> Sample(std::span<const float> logits, std::span<const int32_t> drafts,
                                  const OutputToken& first, const uint32_t* masks);
  // Ends a chunk that scores its `count` tokens. No tokens if it met logits that are not finite.
  std::vector<OutputToken> Score(std::span<const float> logits, int32_t count);

  SlotStart request;          // its tokens grow as they are sampled; rejected drafts stay until they are overwritten
  int32_t given_tokens = 0;   // that came with the SlotStart, and are never overwritten
  int32_t length = 0;         // tokens forwarded, drafts aside
  int32_t selected_at = 0;    // see DecideStep
  int32_t folded_length = 0;  // tokens that are in the recurrent layers' states
  std::vector<int32_t> context_pages;
  std::vector<int32_t> packed_pages;
  LayerBudgets budgets;
};

}  // namespace sfi
