#pragma once

#include <cstdint>
#include <vector>

#include "common/generation.h"

// What the scheduler and an Executor say to each other. A running request lives in a slot, one of max_num_seqs. The
// Executor keeps each slot's tokens, length, page tables, trigger state and penalty counts from step to step, so a step
// can be planned before the tokens of the one ahead of it are known.
namespace sfi {

// Puts a request into a slot, and forgets whatever the slot held.
struct SlotStart {
  int32_t slot = 0;
  // The prompt, then the output from before a preemption, then the forced tokens that are still to come.
  std::vector<int32_t> tokens;
  int32_t prompt_length = 0;
  int32_t prefill_length = 0;  // the prompt and that earlier output
  Policy policy;
  SamplingParams sampling;
  std::vector<LogitBias> logit_biases;
  std::vector<int32_t> stop_tokens;  // only for sampling.min_tokens: the scheduler does the stopping
  bool return_logits = false;
};

// Sets entry `index` of one of a slot's page tables.
struct PageAssignment {
  int32_t slot = 0;
  int32_t index = 0;
  int32_t page = 0;
};

// Computes the KV of positions [begin, end); that of all earlier positions is in the slot's pages. The chunk that ends
// at prefill_length samples a token. If the policy selects at that length it also makes the first selection, and it
// must then hold at least kPromptQueries tokens.
struct PrefillChunk {
  int32_t slot = 0;
  int32_t begin = 0;
  int32_t end = 0;
};

// Applied in the order of its fields. A slot has at most one row, prefill or decode, and a plan has at least one.
struct StepPlan {
  std::vector<SlotStart> starts;
  std::vector<PageAssignment> context_pages;
  std::vector<PageAssignment> packed_pages;  // all of Policy::PackedPages, by the first step that could select
  std::vector<int32_t> decode_slots;         // each forwards its slot's next token, and samples the one after
  std::vector<PrefillChunk> prefills;
};

struct RowResult {
  int32_t slot = 0;
  bool non_finite = false;          // the logits held NaN or infinity: no tokens, and the slot may still be stepped
  std::vector<OutputToken> tokens;  // none for a chunk that does not end its prefill
};

struct StepResult {
  std::vector<RowResult> rows;  // the plan's decode rows, then its prefill rows
};

}  // namespace sfi
