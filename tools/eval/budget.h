#pragma once

#include <algorithm>
#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/common/policy.h"

// Policies that an evaluation derives.
namespace sfi::eval {

// `policy`, changed so that its sink, selection, window and echo pages come to `budget` tokens. The selection takes up
// the difference, or the window if there is no selection. Below 1,540 tokens, where `fast` gives half to its window and
// echo pages, those shrink in proportion. The prefill stays as it is, and so does a policy without fast steps.
inline absl::StatusOr<Policy> WithBudget(Policy policy, int32_t budget) {
  if (!policy.sparse) return policy;
  constexpr int64_t kFullSize = 1536;
  const int64_t size = std::clamp<int64_t>(budget - kFastPolicy.sink, 0, kFullSize);
  policy.recent = std::max(static_cast<int32_t>(policy.recent * size / kFullSize), kPromptQueries);
  policy.echo_pages = static_cast<int32_t>(CeilDiv(policy.echo_pages * size, kFullSize));
  const bool selects = policy.selected > 0;
  const int32_t fixed =
      policy.sink + (policy.summary ? 1 : 0) + kPageTokens * policy.echo_pages + (selects ? policy.recent : 0);
  (selects ? policy.selected : policy.recent) = budget - fixed;
  if (budget - fixed >= (selects ? 1 : kPromptQueries)) return policy;
  return absl::InvalidArgumentError(absl::StrCat(budget, " tokens are too few for its sink, window and echo pages"));
}

inline constexpr int32_t kNoiseFloorPackedPages = 64;

// Full attention by way of fast steps: every candidate is selected and packed, and the window holds all the rest.
constexpr Policy NoiseFloorPolicy(int32_t prompt_length) {
  const int32_t packed = std::min(prompt_length / 2 / kPageTokens, kNoiseFloorPackedPages) * kPageTokens;
  if (packed <= kPromptQueries) return kDensePolicy;
  return {.summary = false,
          .selected = packed - kFastPolicy.sink,
          .recent = prompt_length - packed - 1,
          .echo_pages = 0,
          .min_gap = kNever,
          .max_gap = kNever};
}

}  // namespace sfi::eval
