#include "tools/bench/prompts/set_runner.h"

#include <algorithm>
#include <chrono>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "tools/report/numbers.h"

namespace sfi::bench {
namespace {

using Batch = std::vector<SetPrompt>;
using Requests = std::vector<TokenRequest>;

Requests RequestsOf(const Batch& batch, const Policy& policy) {
  Requests requests;
  for (const SetPrompt& prompt : batch) requests.emplace_back(prompt.request).policy = policy;
  return requests;
}

void Shorten(TokenRequest& request, int32_t tokens) {
  request.max_tokens = std::min(request.max_tokens, tokens);
  const auto most = static_cast<size_t>(request.max_tokens);
  request.forced_tokens.resize(std::min(request.forced_tokens.size(), most));
  request.replayed_drafts.resize(std::min(request.replayed_drafts.size(), most));
}

class SetRunner {
 public:
  // Keeps references.
  SetRunner(const SetPlan& plan, const SetCallbacks& callbacks, EngineSession& session, SetReport& report)
      : plan_(plan), callbacks_(callbacks), session_(session), report_(report) {}

  absl::Status Run(const PromptSet& set, int32_t rows) {
    const size_t first_result = report_.results.size();
    for (size_t first = 0; first < set.prompts.size(); first += rows) {
      const Batch batch = BatchAt(set, first, rows);
      std::optional<Policy> prefilled;
      dense_replies_.clear();
      bool recorded = false;
      for (size_t index = 0; index < plan_.policies.size(); ++index) {
        const auto& [name, policy] = plan_.policies[index];
        // Policies share their prompts' KV only if they compute it alike.
        if (const Policy prefill = policy.WithDenseDecode(); std::exchange(prefilled, prefill) != prefill) {
          SFI_RETURN_IF_ERROR(At(set.name, Prefill(set.name, batch, prefill)));
        }
        // A result reaches the report only once it is complete for this batch.
        SetResult result =
            first == 0 ? SetResult{.set = set.name, .policy = name, .is_dense = policy == kDensePolicy, .batch = rows}
                       : report_.results[first_result + index];
        const absl::StatusOr<std::vector<Reply>> replies = Measure(batch, policy, result);
        SFI_RETURN_IF_ERROR(At(absl::StrCat(set.name, " ", name), replies.status()));
        (first == 0 ? report_.results.emplace_back() : report_.results[first_result + index]) = std::move(result);
        SFI_RETURN_IF_ERROR(callbacks_.on_result(report_));
        if (policy.Verifies() && !std::exchange(recorded, true)) SFI_RETURN_IF_ERROR(Record(set, first, *replies));
      }
    }
    return absl::OkStatus();
  }

 private:
  absl::Status Prefill(const std::string& name, const Batch& batch, const Policy& policy) {
    Requests requests = RequestsOf(batch, policy);
    for (TokenRequest& request : requests) Shorten(request, 1);
    const auto start = std::chrono::steady_clock::now();
    prefilled_tokens_ = 0;
    SFI_RETURN_IF_ERROR(Execute(name, std::move(requests)).status());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    session_.Show(absl::StrFormat("%s: prefilled %d tokens in %.2f s", name, prefilled_tokens_, taken.count()));
    return absl::OkStatus();
  }

  // Adds the batch to `result`, and returns its replies.
  absl::StatusOr<std::vector<Reply>> Measure(const Batch& batch, const Policy& policy, SetResult& result) {
    const std::string name = absl::StrCat(result.set, " ", result.policy);
    const Requests requests = RequestsOf(batch, policy);
    if (result.batches++ == 0) SFI_RETURN_IF_ERROR(WarmUp(name, requests));

    SFI_ASSIGN_OR_RETURN(const BatchRecorder whole, Execute(name, requests));
    SFI_ASSIGN_OR_RETURN(const BatchRecorder steady, KeepFull(name, requests));
    result.whole.Add(whole.timing());
    result.steady.Add(steady.timing());
    std::vector<Reply> replies;
    for (size_t row = 0; row < batch.size(); ++row) {
      const Reply& reply = replies.emplace_back(whole.rows()[row].reply);
      result.prompt_tokens += std::ssize(batch[row].request.prompt);
      for (TaskCounts* counts : {&result.all_tasks, &result.tasks[batch[row].task]}) {
        counts->Count(reply);
        if (!dense_replies_.empty()) counts->Compare(reply, dense_replies_[row]);
        counts->steady_tokens += steady.rows()[row].timed_tokens;
        counts->steady_row_seconds += steady.timing().seconds;
      }
    }
    // A replayed output is forced, so its agreement would mean nothing.
    if (policy == kDensePolicy && !plan_.replayed) dense_replies_ = replies;
    session_.Show(absl::StrFormat("%s: %s tokens/s steady, %s over the whole run", name,
                                  Fixed(steady.timing().TokensPerSecond(), 1),
                                  Fixed(whole.timing().TokensPerSecond(), 1)));
    return replies;
  }

  // Kernels load on first use, and the scheduler learns its step times. Rows end one by one, to meet every batch size.
  absl::Status WarmUp(const std::string& name, Requests requests) {
    const int64_t rows = std::ssize(requests);
    for (int64_t row = 0; row < rows; ++row) {
      Shorten(requests[row], static_cast<int32_t>(1 + (plan_.timing.warmup_tokens - 1) * (row + 1) / rows));
    }
    return Execute(name, std::move(requests)).status();
  }

  absl::StatusOr<BatchRecorder> KeepFull(const std::string& name, Requests requests) {
    if (plan_.timing.steady_seconds == 0) return BatchRecorder(requests.size());
    for (TokenRequest& request : requests) ++request.sampling.seed;
    return Execute(name, std::move(requests), plan_.timing.steady_seconds);
  }

  // Runs a request in each row. For `refill_seconds` of timed steps, one that ends is sent again with the next seed,
  // and then all are cancelled. Returns once the worker is idle, so that no report of this run reaches the next.
  absl::StatusOr<BatchRecorder> Execute(const std::string& name, Requests requests, double refill_seconds = 0) {
    BatchRecorder run(requests.size());
    const auto begin = [&](size_t row, wire::Commands& commands) {
      requests[row].id = session_.NewId();
      run.Begin(row, requests[row].id);
      commands.add.push_back(requests[row]);
      ++requests[row].sampling.seed;
    };
    wire::Commands commands;
    for (size_t row = 0; row < requests.size(); ++row) begin(row, commands);

    bool refills = refill_seconds > 0;
    for (bool busy = true; busy;) {
      if (commands != wire::Commands()) SFI_RETURN_IF_ERROR(session_.Send(std::exchange(commands, {})));
      SFI_ASSIGN_OR_RETURN(const wire::StepReport report, session_.NextReport());
      const std::vector<size_t> finished = run.Record(report);
      SFI_RETURN_IF_ERROR(run.error());
      prefilled_tokens_ += report.prefill_tokens;
      const DecodeTiming& timing = run.timing();
      if (refills && timing.seconds + timing.mixed_seconds >= refill_seconds) {
        refills = false;
        run.StopClock();
        commands.cancel = run.RunningIds();
      }
      if (refills) {
        for (const size_t row : finished) begin(row, commands);
      }
      busy = run.running() || report.load.referenced_pages > 0;
      session_.ShowSometimes(timing.steps > 0 ? absl::StrCat(name, ": decoded ", timing.tokens, " tokens")
                                              : absl::StrCat(name, ": prefilled ", prefilled_tokens_, " tokens"));
    }
    return run;
  }

  // Leaves out the prompts that only fill the set's last batch.
  absl::Status Record(const PromptSet& set, size_t first, const std::vector<Reply>& replies) const {
    for (size_t row = 0; row < replies.size() && first + row < set.prompts.size(); ++row) {
      const SetPrompt& prompt = set.prompts[first + row];
      RecordedReply recorded{.set = set.name, .task = prompt.task, .prompt = prompt.request.prompt};
      std::set<int32_t> boundaries;
      for (const OutputToken& output : replies[row].tokens) {
        recorded.output.push_back(output.token);
        recorded.drafts.push_back(output.draft);
        if (std::ranges::binary_search(plan_.worker.boundary_tokens, output.token)) boundaries.insert(output.token);
      }
      recorded.boundary_tokens.assign(boundaries.begin(), boundaries.end());
      SFI_RETURN_IF_ERROR(callbacks_.on_reply(recorded));
    }
    return absl::OkStatus();
  }

  const SetPlan& plan_;
  const SetCallbacks& callbacks_;
  EngineSession& session_;
  SetReport& report_;
  std::vector<Reply> dense_replies_;  // to the current batch, once dense has run it
  int64_t prefilled_tokens_ = 0;      // for the current batch
};

}  // namespace

absl::Status RunSets(SetPlan plan, const SetCallbacks& callbacks) {
  // The other policies are compared with dense's replies.
  std::ranges::stable_partition(plan.policies, [](const auto& named) { return named.second == kDensePolicy; });
  SetReport report{.model = plan.model,
                   .replayed = plan.replayed,
                   .worker = BenchOptions(plan.worker, plan.policies),
                   .sampling = plan.sampling,
                   .timing = plan.timing};
  EngineSession session(callbacks.on_progress);
  SFI_RETURN_IF_ERROR(session.Start(report.worker));
  report.limits = session.limits();

  std::vector<int32_t> batches;
  for (PromptSet& set : plan.sets) {
    SFI_ASSIGN_OR_RETURN(batches.emplace_back(), FitToWorker(set, plan.batch, plan.policies, report.limits));
  }
  SetRunner runner(plan, callbacks, session, report);
  for (size_t i = 0; i < plan.sets.size(); ++i) SFI_RETURN_IF_ERROR(runner.Run(plan.sets[i], batches[i]));
  return absl::OkStatus();
}

}  // namespace sfi::bench
