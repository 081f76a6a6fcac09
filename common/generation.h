#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/common/policy.h"
#include "kernels/common/sampling.h"
#include "kernels/common/trigger.h"

// A generation as a worker sees it: token ids in, token ids out.
namespace sfi {

using RequestId = uint64_t;  // chosen by the server, and never used twice
using ClientId = uint64_t;   // stands for an API key, or else an address

// What the output must match, from its first token until a stop token.
struct GrammarSpec {
  std::string structural_tag;  // in xgrammar's JSON; empty for none
  bool strict = false;         // refuse it if a part, such as a keyword of a schema, cannot be enforced
  std::string field;           // what errors call it

  bool empty() const { return structural_tag.empty(); }
  bool operator==(const GrammarSpec&) const = default;
};

// What a fast step made of one position of an output, given the right tokens before it.
struct DraftOutcome {
  float margin = 0;     // the lead of its choice over the runner-up, in logits plus the sampler's noise
  bool stands = false;  // its choice was the dense one

  bool operator==(const DraftOutcome&) const = default;
};

// Validated by the server: ids are in the vocabulary, and prompt + max_tokens is within the model's context.
struct TokenRequest {
  RequestId id = 0;
  std::vector<int32_t> prompt;         // not empty
  std::vector<int32_t> forced_tokens;  // the output begins with these, whatever is sampled; at most max_tokens
  int32_t max_tokens = 1;
  std::vector<int32_t> stop_tokens;  // end ids included; a stop token is the output's last token
  SamplingParams sampling;
  std::vector<LogitBias> logit_biases;  // no token twice
  Policy policy;
  int32_t priority = 0;        // lower goes first
  std::string cache_salt;      // requests share cached prefixes only if their salts are equal
  bool return_logits = false;  // for comparisons between policies and implementations
  GrammarSpec grammar;         // needs a stop token, and no min_tokens
  ClientId client = 0;         // clients share a busy worker evenly
  // For benchmarks that replay a record: none, or one for each forced token. They replace what the fast steps give, and
  // a draft then stands if it is the forced token.
  std::vector<DraftOutcome> replayed_drafts;
  // The prompt's tokens after the first come back before the output, each with its logprob. It needs the dense policy,
  // and neither penalties nor a grammar.
  bool scores_prompt = false;

  bool operator==(const TokenRequest&) const = default;
};

struct OutputToken {
  int32_t token = 0;          // what the sequence continues with
  int32_t sampled_token = 0;  // what the sampler chose: `token`, unless that was forced
  float logprob = 0;          // of `token`
  StepKind kind = StepKind::kPrefill;
  int32_t context_tokens = 0;              // the length that the step saw, the forwarded token included
  int32_t tokens_read = 0;                 // KV tokens that each head read, with echo pages counted whole
  std::vector<TokenLogprob> top_logprobs;  // most likely first, ties to the lower id
  std::vector<float> logits;               // [vocabulary], if the request asked
  // Of a refresh that replaces a selection: the share of its attention that a fast step would have read.
  std::optional<float> coverage;
  // The scheduler sets these on the first token of a verify row, and adds what the drafts read to its tokens_read.
  int32_t drafts = 0;  // from fast steps, copies and the grammar
  int32_t accepted_drafts = 0;
  int32_t draft_steps = 0;  // the fast steps that went into those drafts
  // Set by the scheduler on any token that a fast step drafted.
  std::optional<DraftOutcome> draft;

  // The fast steps that this token accounts for.
  int32_t FastSteps() const { return kind == StepKind::kFast ? 1 : draft_steps; }
  bool operator==(const OutputToken&) const = default;
};

enum class FinishReason : int32_t { kStop, kLength, kCancelled, kError };

// What happened to one request in one step. Every request gets exactly one update with `finish`, its last.
struct RequestUpdate {
  RequestId id = 0;
  std::optional<int32_t> cached_tokens;  // set once, when the request first leaves the queue
  int32_t host_cached_tokens = 0;        // those of them that came from the host tier
  std::vector<OutputToken> tokens;
  std::optional<FinishReason> finish;
  absl::Status error;  // the cause of kError

  bool operator==(const RequestUpdate&) const = default;
};

struct WorkerLoad {
  int32_t running = 0;
  int32_t waiting = 0;
  int32_t referenced_pages = 0;  // cached pages that could be evicted do not count
  int64_t preemptions = 0;       // since the worker started

  bool operator==(const WorkerLoad&) const = default;
};

}  // namespace sfi
