#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"
#include "kernels/common/policy.h"
#include "kernels/common/sampling.h"
#include "kernels/common/trigger.h"

// The rules of drafting and verifying that both executors share. worker/step/step_plan.h says how they are used.
namespace sfi {

enum class Gear : int32_t {
  kTriggered,  // DecideStep chooses
  kDraft,
  kVerify,
};

// What the host has decided for one decode row.
struct DecodeRole {
  Gear gear = Gear::kTriggered;
  int32_t drafts = 0;  // that a kVerify row checks; zero for the others

  // The tokens that the row forwards, and samples at.
  SFI_HOST_DEVICE constexpr int32_t NumTokens() const { return drafts + 1; }
  bool operator==(const DecodeRole&) const = default;
};

// What a slot's latest draft rows sampled. Its tokens cannot tell, since forced ones are not overwritten.
struct DraftChoices {
  int32_t tokens[kMaxDrafts + 1];

  // `position` is the index in the sequence that the choice was for.
  SFI_HOST_DEVICE constexpr int32_t& At(int32_t position) { return tokens[position % (kMaxDrafts + 1)]; }
};

// The kind of a verify row's first token. `length` is the one that its first query sees.
SFI_HOST_DEVICE constexpr StepKind KindOfVerify(const Policy& policy, int32_t length, int32_t selected_at) {
  if (!policy.SelectsAt(length)) return StepKind::kDense;
  return selected_at == 0 ? StepKind::kRefreshFirst : StepKind::kRefreshVerify;
}

// Whether a verify row goes on past `position`, for which the draft row sampled `drafted` and it has sampled `dense`.
// A forced token is right whatever was drafted, but the row ends there all the same if the two differ, so that forced
// text costs what its like would cost if generated.
SFI_HOST_DEVICE constexpr bool DraftStands(const SamplingParams& params, int32_t position, bool is_forced,
                                           int32_t drafted, int32_t dense) {
  if (!is_forced || params.forced_acceptance < 0) return drafted == dense;
  const auto bits = static_cast<uint32_t>(MixBits(NoiseKey(params.seed, position)) >> 40U);
  return static_cast<float>(bits) * 0x1p-24F < params.forced_acceptance;
}

}  // namespace sfi
