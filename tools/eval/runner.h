#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "absl/status/status.h"
#include "server/core/served_model.h"
#include "server/pool/worker_process.h"
#include "tools/eval/cases.h"
#include "tools/eval/figures.h"
#include "tools/eval/plan.h"

namespace sfi::eval {

// Runs cases on one started worker with prefix caching, as many at once as its batch and its pool hold.
//
// With teacher forcing, dense writes a case's output first. Then every other row is made to follow that output, and a
// row that would have left it also runs free. Without it, all rows run free at once. They share the pages of one
// prefill, apart from those that prefill sparsely.
class Runner {
 public:
  struct Callbacks {
    std::function<bool()> may_begin;                                          // further cases; the first always do
    std::function<absl::Status(int64_t prefilled, int64_t decoded)> on_step;  // tokens so far; an error ends the run
    std::function<void(size_t case_index, std::vector<Outcome>)> on_case;     // cases end in any order
  };

  // All three must outlive the runner.
  Runner(const Plan& plan, const ServedModel& model, WorkerProcess& worker)
      : plan_(plan), model_(model), worker_(worker) {}

  // Runs nothing unless every case fits. May be called once.
  absl::Status Run(const std::vector<Case>& cases, const Callbacks& callbacks);

 private:
  enum class Stage { kDense, kForced, kFree };  // the first two only with teacher forcing

  struct Job {
    size_t case_index = 0;
    size_t row = 0;  // of the report
    Stage stage = Stage::kDense;
    std::vector<OutputToken> tokens;
  };

  struct Row {
    Policy policy;
    int32_t pages = 0;  // that one of its requests needs beside the shared ones
    bool is_done = false;
  };

  // A case from its first request to its last. A row's pages are set aside until it is done: a worker that is short of
  // them preempts, or runs a request dense, and either would flatter a policy.
  struct Trial {
    const Case* item = nullptr;
    std::vector<Row> rows;
    int32_t shared_pages = 0;
    int32_t running_pages = 0;  // of the rows that are at the worker
    std::deque<Job> waiting;
    std::vector<OutputToken> dense;
    std::vector<Outcome> outcomes;  // for each row
  };

  Trial TrialOf(const Case& item) const;
  absl::Status CheckFits(const Case& item) const;
  int64_t ReservedPages(const Trial& trial) const;
  void Admit(const std::vector<Case>& cases);
  absl::Status Submit();
  TokenRequest RequestOf(const Trial& trial, const Job& job) const;
  absl::Status Record(RequestUpdate& update, const Callbacks& callbacks);
  absl::Status Conclude(Trial& trial, const Job& job) const;
  absl::Status Score(const Case& item, const std::vector<OutputToken>& tokens, Outcome& outcome) const;

  const Plan& plan_;
  const ServedModel& model_;
  WorkerProcess& worker_;
  std::map<size_t, Trial> trials_;  // by case index
  std::map<RequestId, Job> jobs_;   // at the worker
  size_t next_case_ = 0;
  RequestId next_id_ = 1;
};

}  // namespace sfi::eval
