#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/model_weights.h"
#include "worker/step/executor.h"

// Drives an Executor without the scheduler, so that a test decides how the work is cut into steps.
namespace sfi {

// OK, or why this build or this machine cannot run the CUDA executor.
absl::Status CudaAvailable();

// The executor of `options.device`, which is not kAuto. CUDA ranks share one GPU, unless there is one for each.
absl::StatusOr<std::unique_ptr<Executor>> CreateTestExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                             const ModelWeights& weights,
                                                             const LoadProgressCallback& on_progress);

struct Job {
  std::vector<int32_t> prompt;
  std::vector<int32_t> earlier_output;  // as if from before a preemption
  std::vector<int32_t> forced;
  int32_t num_tokens = 1;  // to produce, the forced ones included
  Policy policy = kDensePolicy;
  SamplingParams sampling{.temperature = 0};
  std::vector<LogitBias> logit_biases;
  std::vector<int32_t> stop_tokens;
  bool return_logits = true;
  std::vector<int32_t> cached_pages;  // already hold the start of the prompt
  // In a model with recurrent layers: where the prefill saves snapshot 0, from which a job with cached pages starts.
  int32_t snapshot_at = 0;
  // If the policy verifies: the draft rows before each verify, and what each verify selects, both taken in turn. A
  // negative size selects nothing; with none, every verify that can selects as the policy says.
  std::vector<int32_t> draft_lengths = {7};
  std::vector<int32_t> selection_sizes;
  // What a copy would foretell of the output. Each draft row carries `riders` of it, and each verify `copies`.
  std::vector<int32_t> foretold;
  int32_t riders = 0;
  int32_t copies = 0;
  // For each of the first tokens; an empty one leaves its token free. A policy that verifies needs all or none.
  std::vector<std::vector<uint32_t>> masks;
};

struct Outcome {
  std::vector<OutputToken> tokens;
  int32_t non_finite_steps = 0;            // a job is stepped to its end, unless the step had drafts
  std::vector<int32_t> context_pages;      // intact until another job takes them
  std::vector<int32_t> draft_tokens_read;  // of each draft row
  std::vector<Choice> choices;             // of the draft rows, as far as they became drafts
  std::vector<int32_t> drafted;            // of the verify rows
};

struct Schedule {
  int32_t chunk_tokens = INT32_MAX;  // of one row
  int32_t max_rows = INT32_MAX;
  int32_t steps_in_flight = 1;
  int32_t first_page = 0;            // lower ones stay unused
  uint32_t seed = 0;                 // shuffles the pages and the slots
  std::vector<BlockCopy> transfers;  // the Executor's first; the first step starts them and awaits them
};

// Runs the jobs to their ends, as many at once as there are slots. Pages are assigned as late as the contract allows,
// and those freed last are used first. As the scheduler does, it sets `drafts` and `accepted_drafts`, and
// lets the drafts of forced tokens stand as often as `forced_acceptance` says.
std::vector<Outcome> RunJobs(Executor& executor, std::span<const Job> jobs, const Schedule& schedule = {});

inline Outcome RunJob(Executor& executor, const Job& job, const Schedule& schedule = {}) {
  return RunJobs(executor, {&job, 1}, schedule).front();
}

}  // namespace sfi
