#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "common/generation.h"
#include "kernels/common/drafts.h"
#include "worker/step/block_copy.h"

// The contract between the scheduler and an Executor. A running request occupies a slot, one of max_num_seqs, and has
// at most one row in a step. The Executor keeps each slot's tokens, length, page tables, trigger state and penalty
// counts between steps, so the scheduler can plan a step before the tokens of the one ahead of it are known.
// docs/glossary.md defines selection, packed pages and the other terms of Slow-Fast decoding.
//
// Decode rows. Let the slot have the KV of m tokens, so that token m is the next to forward. "Sampling for position p"
// uses NoiseKey(seed, p). A token is forced if it came with the SlotStart, and nothing overwrites it.
//
// kTriggered, for every policy but those that verify: forwards token m in the way that DecideStep gives, samples for
// m + 1, and appends and returns that token.
//
// The other two modes carry d drafts, which the host has chosen for positions m + 1 to m + d. They are forwarded in
// those places, unless a token is forced there.
//
// kDraft, only while the slot has a selection: forwards tokens m + skipped to m + d as causal fast steps, all with the
// view and the echo pages of the first. Draft rows since the last verify row have forwarded the skipped ones. After
// each token it samples, and returns that as a Choice. It changes neither m nor the penalty counts, and is never
// non_finite: it then chooses any token of the vocabulary. Drafts decide nothing but the speed, so they have no masks.
//
// kVerify:
// 1. It forwards tokens m to m + d with dense causal attention, and writes their KV anew.
// 2. If it has a `selection`, it selects from its first query alone, just as a kTriggered refresh at length m + 1
//    would. Its policy has that `selected` from then on.
// 3. For i = 0, 1, ...: it samples for position m + i + 1 from query i, with the bias, ban and penalties that a dense
//    row would have there (tokens up to m + i count), and appends and returns that token. It goes on while i < d and
//    DraftStands.
// 4. Having returned k tokens, from 1 to d + 1, the slot has the KV of m + k tokens, and has counted those k.
// Token i has context_tokens m + i + 1, and the logprobs and logits of query i. Token 0 has the KindOfVerify, and
// tokens_read m + d + 1. The others are kVerified, with tokens_read 0. If step 3 reaches logits that are not finite,
// the slot ends there as if it had sampled, and the row is non_finite. Logits that it does not reach do not matter.
//
// Coverage. A refresh of either mode that replaces an earlier selection sets `coverage` on its first token: the mean,
// over layers and query heads, of its first query's softmax over the whole context, summed over what
// ViewOfFastStep(policy, that query's length, the earlier selected_at) names: the first packed_tokens of the outgoing
// packed buffer, and the positions from window_start on. Echo pages are left out.
namespace sfi {

// Tells a verify row to make a new selection.
struct Selection {
  int32_t selected = 0;   // replaces the policy's `selected`, and must leave SelectsAt true at the row's first length
  bool replaces = false;  // the packed pages still hold the slot's last selection

  bool operator==(const Selection&) const = default;
};

// What the host has decided for one decode row.
struct DecodeRole {
  DecodeMode mode = DecodeMode::kTriggered;
  std::vector<int32_t> drafts;  // at most WorkerLimits::max_drafts
  int32_t skipped = 0;          // of a draft row
  std::optional<Selection> selection;

  // The tokens that the row forwards, and samples at.
  int32_t NumTokens() const { return static_cast<int32_t>(drafts.size()) + 1 - skipped; }
  bool operator==(const DecodeRole&) const = default;
};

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
  bool scores_prompt = false;  // see PrefillChunk
};

// Sets entry `index` of one of a slot's page tables.
struct PageAssignment {
  int32_t slot = 0;
  int32_t index = 0;
  int32_t page = 0;
};

// Computes the KV of positions [begin, end); that of all earlier positions is in the slot's pages. The chunk that ends
// at prefill_length samples a token. If the policy's PrefillSelectsAt says so it also makes the first selection, and it
// must then hold at least kPromptQueries tokens. In a slot that scores its prompt, a chunk samples after each of its
// tokens, and returns them all; the prompt's own are forced.
struct PrefillChunk {
  int32_t slot = 0;
  int32_t begin = 0;
  int32_t end = 0;
};

// One step. The Executor applies the fields in order. A plan has at least one row, and a slot has at most one, prefill
// or decode.
//
// It keeps within WorkerLimits: max_num_batched_tokens, max_sampled_tokens, and selector_tokens for the rows that could
// select. A verify row counts towards the last only if it selects, and then with the length at its first token.
struct StepPlan {
  // Copies of pages between the device and the host. They are made in order, after those of earlier plans, but beside
  // the steps: no step in flight uses their device pages. They are counted from the Executor's start.
  std::vector<BlockCopy> transfers;
  int64_t awaited_transfers = 0;  // the step starts once this many have finished, and uses no page of a later one
  // Made in order, after all earlier steps. A slot's state outlasts a SlotStart, and a prefill from 0 ignores it.
  std::vector<BlockCopy> state_copies;
  std::vector<SlotStart> starts;
  std::vector<PageAssignment> context_pages;
  std::vector<PageAssignment> packed_pages;  // all of Policy::PackedPages, by the first step that could select
  std::vector<int32_t> decode_slots;         // each has context pages for all that it forwards
  std::vector<PrefillChunk> prefills;
  std::vector<DecodeRole> decode_roles;  // one for each of decode_slots
  // The slots whose sampling waits for Executor::SupplyMasks. Each has a row that returns tokens.
  std::vector<int32_t> masked_slots;
};

struct RowResult {
  int32_t slot = 0;
  bool non_finite = false;          // the logits held NaN or infinity: no tokens, and the slot may still be stepped
  std::vector<OutputToken> tokens;  // none for a draft row, or a chunk that does not sample
  int32_t draft_tokens_read = 0;    // of a draft row: the KV tokens that its last token read
  std::vector<Choice> choices;      // of a draft row: one for each token that it forwarded
};

struct StepResult {
  std::vector<RowResult> rows;  // the plan's decode rows, then its prefill rows
  int64_t finished_transfers = 0;
  bool host_memory_is_short = false;  // no transfer should go to a host page that none has used yet
};

}  // namespace sfi
