#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "tests/sched/fake_executor.h"
#include "worker/sched/scheduler.h"

namespace sfi::testing {

// Selects past 52 tokens, into 3 packed pages.
inline constexpr Policy kTinyPolicy{.selected = 32, .recent = 16, .echo_pages = 0, .min_gap = 3, .max_gap = 9};
inline constexpr Policy kTinyExact{
    .selected = 32, .recent = 16, .echo_pages = 0, .max_drafts = kMaxDrafts, .always_draft = true};

// Serves contexts as long as the pool, with no shortage of Selector scratch.
SchedulerOptions OptionsFor(int32_t num_pages, int32_t max_num_seqs = 8, int32_t max_num_batched_tokens = 64);

// A dense request. Prompts with one `text` are prefixes of each other, and others differ within the first page.
TokenRequest MakeRequest(RequestId id, int32_t prompt_length, int32_t max_tokens, uint64_t text);

// All that a client has seen of one request.
struct Transcript {
  TokenRequest request;
  std::optional<int32_t> cached_tokens;
  int32_t scored = 0;  // tokens of the prompt
  std::vector<int32_t> tokens;
  std::vector<StepKind> kinds;
  std::vector<int32_t> draft_lengths;  // of each verify row that had drafts
  int32_t accepted_drafts = 0;
  int32_t draft_steps = 0;
  std::vector<std::optional<DraftOutcome>> outcomes;  // of each token
  std::optional<FinishReason> finish;
  absl::Status error;

  int64_t Count(StepKind kind) const;
  // Requires that updates come in a legal order.
  void Apply(const RequestUpdate& update);
};

// A Scheduler joined to a FakeExecutor, with the moment of each submission and collection left to the test.
class Harness {
 public:
  explicit Harness(const SchedulerOptions& options, uint64_t seed = 0);

  void Add(const TokenRequest& request);
  void Cancel(RequestId id);
  // Plans and submits a step, if one can run and the executor has room. The plan is valid until the next call.
  // As the engine does, it collects the earlier steps if this one has masks.
  const StepPlan* Submit();
  void Collect();
  // From now on each step takes this long, and the scheduler is told so.
  void TimeSteps(std::function<double(const StepLoad&)> seconds) { step_seconds_ = std::move(seconds); }
  double seconds() const { return seconds_; }
  // Fills the pipeline, and then commits one step.
  void Step();
  // Steps until the scheduler is idle, and Requires that no page is then referenced.
  void Drain();

  const Transcript& operator[](RequestId id) const { return transcripts_.at(id); }
  const std::map<RequestId, Transcript>& transcripts() const { return transcripts_; }
  FakeExecutor& executor() { return executor_; }
  const FakeExecutor& executor() const { return executor_; }
  WorkerLoad load() const { return scheduler_.load(); }
  bool idle() const { return scheduler_.idle(); }
  int in_flight() const { return in_flight_; }

 private:
  void TakeUpdates();

  Scheduler scheduler_;
  FakeExecutor executor_;
  std::map<RequestId, Transcript> transcripts_;
  int in_flight_ = 0;
  std::function<double(const StepLoad&)> step_seconds_;
  std::deque<StepLoad> loads_;  // of the steps in flight
  double seconds_ = 0;
};

}  // namespace sfi::testing
