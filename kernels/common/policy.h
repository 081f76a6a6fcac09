#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/common/kv_layout.h"

namespace sfi {

inline constexpr int32_t kNever = INT32_MAX;  // a gap that no request reaches
inline constexpr int32_t kMaxEchoPages = 64;
inline constexpr int32_t kMaxEchoMatch = 32;  // tokens compared for one echo match
inline constexpr int32_t kMaxReach = 256;
inline constexpr int32_t kMaxDrafts = 31;
inline constexpr int32_t kMaxSelectionScale = 4;  // a policy that verifies may select this many times its `selected`
inline constexpr int32_t kPromptQueries = 16;     // the last prompt tokens, whose queries make the first selection

// How the selected tokens are shared among the layers: see kernels/common/layer_budget.h.
enum class Allocation : int32_t { kEven, kPyramid, kAdaptive };
inline constexpr const char* kAllocationNames[] = {"even", "pyramid", "adaptive"};

// What a request attends to, and when it selects again. docs/algorithm.md defines each field.
// The defaults are the `fast` policy.
struct Policy {
  bool sparse = true;  // false: every decode step is dense, and only the prefill_ fields are used
  bool anchored = true;
  bool summary = true;
  bool trail = true;
  int32_t sink = 4;
  int32_t selected = 1536;  // the mean over the layers
  int32_t recent = 512;     // at least kPromptQueries
  int32_t echo_pages = 16;
  int32_t min_gap = 32;
  int32_t max_gap = 64;
  int32_t reach = 32;
  float prior_clip = 0.02F;
  float nms = 0.5F;
  float exclusivity = 0.0F;
  float memory = 0.5F;
  Allocation allocation = Allocation::kEven;
  int32_t layer_cap = 4;      // with kAdaptive, a layer has at most this many times `selected`
  int32_t max_drafts = 0;     // above zero, fast steps only draft and a slow step verifies them; the gaps are unused
  bool always_draft = false;  // with max_drafts: draft even where the cost model says that it does not pay
  // See docs/sparse-prefill.md.
  float prefill_share = 1.0F;     // of its context, that a block of prompt tokens reads
  int32_t prefill_floor = 16384;  // tokens that it reads at least
  int32_t prefill_tail = 1024;    // the last tokens of a prompt, which read everything; at least kPromptQueries

  SFI_HOST_DEVICE constexpr bool PrefillsSparsely() const { return prefill_share < 1; }
  SFI_HOST_DEVICE constexpr bool Verifies() const { return sparse && max_drafts > 0; }
  // Whether a context of `length` tokens is past what a fast step would read anyway.
  SFI_HOST_DEVICE constexpr bool SelectsAt(int32_t length) const {
    return sparse && length > sink + selected + recent + kPageTokens * echo_pages;
  }
  // Whether a prefill of `length` tokens ends with a selection. Under a policy that verifies, only verify rows select.
  SFI_HOST_DEVICE constexpr bool PrefillSelectsAt(int32_t length) const { return !Verifies() && SelectsAt(length); }
  SFI_HOST_DEVICE constexpr int32_t WindowStart(int32_t length) const {
    return Max(length - recent, 0) / kPageTokens * kPageTokens;
  }
  // Candidates are the positions [sink, sink + NumCandidates).
  SFI_HOST_DEVICE constexpr int32_t NumCandidates(int32_t length) const { return Max(WindowStart(length) - sink, 0); }
  // The packed buffer holds the sink tokens, then the selected ones in ascending order.
  SFI_HOST_DEVICE constexpr int32_t NumPacked(int32_t length) const {
    return sink + Min(selected, NumCandidates(length));
  }
  // 1 if a summary of the candidates that were left out follows those, and otherwise 0.
  SFI_HOST_DEVICE constexpr int32_t NumSummaries(int32_t length) const {
    return summary && NumCandidates(length) > selected ? 1 : 0;
  }
  SFI_HOST_DEVICE constexpr bool DiffersByLayer() const { return sparse && allocation != Allocation::kEven; }
  SFI_HOST_DEVICE constexpr int32_t MostSelectedInALayer() const {
    return selected * (allocation == Allocation::kAdaptive ? layer_cap : allocation == Allocation::kPyramid ? 2 : 1);
  }
  // A page spans all layers, so each has room for the largest selection.
  SFI_HOST_DEVICE constexpr int32_t PackedPages() const {
    return sparse ? PagesFor(sink + MostSelectedInALayer() + (summary ? 1 : 0)) : 0;
  }
  SFI_HOST_DEVICE constexpr int32_t TrailPages() const { return trail ? echo_pages / 2 : 0; }

  SFI_HOST_DEVICE constexpr Policy WithSelected(int32_t count) const {
    Policy sized = *this;
    sized.selected = count;
    return sized;
  }
  // These two change one phase, and keep the other.
  constexpr Policy WithDenseDecode() const {
    return {
        .sparse = false, .prefill_share = prefill_share, .prefill_floor = prefill_floor, .prefill_tail = prefill_tail};
  }
  constexpr Policy WithDensePrefill() const {
    Policy dense = *this;
    dense.prefill_share = Policy().prefill_share;
    dense.prefill_floor = Policy().prefill_floor;
    dense.prefill_tail = Policy().prefill_tail;
    return dense;
  }
  // The packed pages of the largest selection that the scheduler may choose.
  SFI_HOST_DEVICE constexpr int32_t MaxPackedPages() const {
    return WithSelected(selected * (Verifies() ? kMaxSelectionScale : 1)).PackedPages();
  }

  bool operator==(const Policy&) const = default;
};

inline constexpr Policy kFastPolicy{};
inline constexpr Policy kDensePolicy{.sparse = false};
inline constexpr Policy kExactPolicy{.max_drafts = kMaxDrafts};
inline constexpr Policy kPaperPolicy{.anchored = false,
                                     .summary = false,
                                     .trail = false,
                                     .selected = 2048,
                                     .recent = 256,
                                     .echo_pages = 0,
                                     .min_gap = 0,
                                     .reach = 0,
                                     .exclusivity = 0.35F,
                                     .memory = 0.0F};

}  // namespace sfi
