#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/common/policy.h"

namespace sfi {

// How the step that produced a token attended.
enum class StepKind : int32_t {
  kPrefill,          // the end of a prefill: neither slow nor fast
  kFast,             // packed buffer, echo pages and recent window
  kVerified,         // no step of its own: the slow step that gave the token before it went on to this one
  kDense,            // the whole context, and no selection
  kRefreshFirst,     // the whole context, then the first selection
  kRefreshBoundary,  // the whole context, then a selection, at a boundary token
  kRefreshMaxGap,    // the whole context, then a selection, because the last one grew old
  kRefreshVerify,    // the whole context, to verify drafts, then a selection
};

SFI_HOST_DEVICE constexpr bool IsRefresh(StepKind kind) { return kind >= StepKind::kRefreshFirst; }
SFI_HOST_DEVICE constexpr bool IsSlow(StepKind kind) { return kind >= StepKind::kDense; }

// `length` includes the token that the step forwards. `selected_at` is the length at the request's last selection,
// or 0 before the first. The two are all of a request's trigger state.
SFI_HOST_DEVICE constexpr StepKind DecideStep(const Policy& policy, int32_t length, int32_t selected_at,
                                              bool is_boundary) {
  if (!policy.SelectsAt(length)) return StepKind::kDense;
  if (selected_at == 0) return StepKind::kRefreshFirst;
  const int32_t age = length - selected_at;
  if (is_boundary && age >= policy.min_gap) return StepKind::kRefreshBoundary;
  return age >= policy.max_gap ? StepKind::kRefreshMaxGap : StepKind::kFast;
}

// What a fast step reads besides its echo pages, which lie below `window_start`.
struct FastView {
  int32_t packed_tokens;
  int32_t window_start;
  int32_t summaries = 0;  // in the packed buffer, after its tokens
};

// What one layer's packed buffer holds.
struct PackedSize {
  int32_t tokens = 0;
  int32_t summaries = 0;

  SFI_HOST_DEVICE static constexpr PackedSize Of(const Policy& of_layer, int32_t length) {
    return {of_layer.NumPacked(length), of_layer.NumSummaries(length)};
  }
  // Sink tokens that are still inside the window must not count twice.
  SFI_HOST_DEVICE constexpr FastView View(int32_t window_start) const {
    return {Min(tokens, window_start), window_start, summaries};
  }
};

SFI_HOST_DEVICE constexpr FastView ViewOfFastStep(const Policy& policy, int32_t length, int32_t selected_at) {
  return PackedSize::Of(policy, selected_at).View(policy.WindowStart(policy.anchored ? selected_at : length));
}

}  // namespace sfi
