#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "common/generation.h"
#include "common/worker_options.h"

// The requests of a benchmark. Their text is seeded noise: what a step costs depends on lengths, triggers and echo
// matches, and those are fixed here.
namespace sfi::bench {

inline constexpr int32_t kBoundaryToken = 0;
// Only ids below this are used: few enough that any token has more earlier matches than there are echo pages.
inline constexpr int32_t kAlphabet = 32;

inline constexpr int32_t kMostRowsThatFit = 0;

struct Case {
  int32_t rows = kMostRowsThatFit;
  int32_t context = 0;  // each row's prompt

  bool operator==(const Case&) const = default;
};

struct Workload {
  int32_t steps = 512;
  // The first selections are made together, so rows need about two periods to settle into their own rhythms.
  int32_t warmup_steps = 80;
  int32_t slow_every = 40;
  bool stagger = true;
  SamplingParams sampling{.forced_acceptance = 0.9F};
};

// Tokens that a row asks for beyond one a step. They let a policy that verifies draft in full to the last timed step.
inline int32_t SpareTokens(const Policy& policy) { return policy.Verifies() ? policy.max_drafts + 1 : 0; }

// Row `row` of the set of prompts that `text` names, asking for one token. No two rows or sets share a prefix.
TokenRequest PrefillRequest(const Workload& workload, const Policy& policy, int32_t context, uint64_t text,
                            int32_t row);

// The same prompts with forced outputs. leads[row] is how many tokens the row will have when every row has one. From
// then on all decode together for the warm-up and the timed steps, and meet their boundaries in turn or all at once.
std::vector<TokenRequest> DecodeRequests(const Workload& workload, const Policy& policy, int32_t context, uint64_t text,
                                         const std::vector<int32_t>& leads);

// RESOURCE_EXHAUSTED, with the numbers and the flag to change, unless the worker can run all rows in every step.
absl::Status CheckFits(const Workload& workload, const Policy& policy, const Case& size, int32_t longest_lead,
                       const WorkerLimits& limits);

}  // namespace sfi::bench
