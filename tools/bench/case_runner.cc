#include "tools/bench/case_runner.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/check.h"
#include "base/status_macros.h"
#include "common/kv_salt.h"

namespace sfi::bench {
namespace {

constexpr int32_t kFirstUseTokens = 256;
constexpr int kMaxAttempts = 4;
constexpr int32_t kAllSlowSteps = 11;
constexpr int32_t kAllSlowWarmupSteps = 3;

}  // namespace

absl::StatusOr<CaseResult> CaseRunner::Run(const Case& size, const std::string& policy_name, const Policy& policy) {
  CaseResult result{.size = size, .policy = policy_name};
  const std::string name = absl::StrCat(CaseName(size), " ", policy_name);
  const absl::Status status = Measure(name, policy, result);
  if (absl::IsResourceExhausted(status)) {
    result.skipped = absl::StrCat(status.message());
    session_.Show(absl::StrCat(name, ": skipped: ", result.skipped));
    return result;
  }
  if (!status.ok()) return absl::Status(status.code(), absl::StrCat(name, ": ", status.message()));
  session_.Show(absl::StrFormat("%s: %.1f tokens/s, %.3f ms a step", name, result.decode.tokens_per_s,
                                result.decode.mean_step_ms));
  return result;
}

absl::Status CaseRunner::Measure(const std::string& name, const Policy& policy, CaseResult& result) {
  const Case& size = result.size;
  SFI_RETURN_IF_ERROR(CheckFits(workload_, policy, size, /*longest_lead=*/1, session_.limits()));
  SFI_RETURN_IF_ERROR(Prefill(size, policy));
  result.prefill_tokens_per_s = static_cast<double>(prompts_.tokens) / prompts_.seconds;
  SFI_ASSIGN_OR_RETURN(result.decode, Decode(size, name, workload_, policy));
  if (!policy.SelectsAt(size.context) || policy.Verifies()) return absl::OkStatus();

  // The worst step, in which every row selects. A few are enough, and the prompts are still cached.
  Policy always_slow = policy;
  always_slow.min_gap = always_slow.max_gap = 1;
  Workload brief = workload_;
  brief.steps = std::min(brief.steps, kAllSlowSteps);
  brief.warmup_steps = std::min(brief.warmup_steps, kAllSlowWarmupSteps);
  SFI_ASSIGN_OR_RETURN(const DecodeFigures all_slow, Decode(size, name, brief, always_slow));
  SFI_CHECK(all_slow.slow_share == 1);
  result.all_slow_step_ms = all_slow.p50_step_ms;
  return absl::OkStatus();
}

absl::Status CaseRunner::Prefill(const Case& size, const Policy& policy) {
  if (prompts_.context == 0) {
    // Libraries load their kernels on first use, which is no part of a prefill's cost.
    const TokenRequest first_use =
        PrefillRequest(workload_, policy, std::min(size.context, kFirstUseTokens), prompts_.text, /*row=*/0);
    SFI_RETURN_IF_ERROR(Execute({first_use}, [](const RunRecorder&) { return true; }).status());
  }
  const std::string method = PrefillMethod(policy, size.context);
  if (prompts_.context != size.context || prompts_.method != method) {
    prompts_ = {.context = size.context, .method = method, .text = prompts_.text + 1};
  }

  std::vector<TokenRequest> requests;
  for (; prompts_.rows < size.rows; ++prompts_.rows) {
    requests.push_back(PrefillRequest(workload_, policy, size.context, prompts_.text, prompts_.rows));
  }
  if (requests.empty()) return absl::OkStatus();
  const int64_t total = std::ssize(requests) * size.context;
  const auto show = [&](const RunRecorder& run) {
    session_.ShowSometimes(
        absl::StrFormat("%s: prefilled %d of %d tokens", CaseName(size), run.prefill_tokens(), total));
    return true;
  };
  SFI_ASSIGN_OR_RETURN(const RunRecorder run, Execute(std::move(requests), show));
  prompts_.tokens += run.prefill_tokens();
  prompts_.seconds += run.elapsed_s();
  session_.Show(
      absl::StrFormat("%s: prefilled %d tokens in %.2f s", CaseName(size), run.prefill_tokens(), run.elapsed_s()));
  return absl::OkStatus();
}

// Boundaries and lengths are laid out for the leads that the rows will have. Mostly all start in one step. If they do
// not, the run is cancelled and laid out for the leads that it showed, which the scheduler will give again.
absl::StatusOr<DecodeFigures> CaseRunner::Decode(const Case& size, const std::string& name, const Workload& workload,
                                                 const Policy& policy) {
  const int32_t total_steps = workload.warmup_steps + workload.steps;
  std::vector<int32_t> leads(size.rows, 1);
  const auto watch = [&](const RunRecorder& run) {
    session_.ShowSometimes(absl::StrFormat("%s: step %d of %d", name, run.full_steps().size(), total_steps));
    // How many tokens drafts will give is not known beforehand, so such rows ask for enough and are cancelled.
    if (policy.Verifies() && std::ssize(run.full_steps()) >= total_steps) return false;
    return run.Leads().value_or(leads) == leads;
  };
  for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
    SFI_RETURN_IF_ERROR(CheckFits(workload, policy, size, std::ranges::max(leads), session_.limits()));
    SFI_ASSIGN_OR_RETURN(const RunRecorder run, Execute(DecodeRequests(workload, policy, size.context, prompts_.text,
                                                                       leads, session_.limits().vocab_size),
                                                        watch));
    const std::vector<StepSample>& steps = run.full_steps();
    if (run.Leads() == leads && std::ssize(steps) >= total_steps) {
      return Summarize({steps.begin() + workload.warmup_steps, steps.begin() + total_steps}, traffic_);
    }
    leads = run.Leads().value_or(leads);
  }
  return absl::ResourceExhaustedError("the worker did not keep all rows decoding together");
}

// Returns once the worker is idle again, so that no report of this run reaches the next.
absl::StatusOr<RunRecorder> CaseRunner::Execute(std::vector<TokenRequest> requests, const Watcher& watch) {
  const auto rows = static_cast<int32_t>(requests.size());
  wire::Commands cancel_all;
  for (TokenRequest& request : requests) request.id = cancel_all.cancel.emplace_back(session_.NewId());
  RunRecorder run(requests.front().id, rows, /*take_turns=*/requests.front().policy.Verifies());
  SFI_RETURN_IF_ERROR(session_.Send({.add = std::move(requests)}));

  bool cancelled = false;
  for (bool busy = true; busy;) {
    SFI_ASSIGN_OR_RETURN(const wire::StepReport report, session_.NextReport());
    run.Record(report);
    SFI_RETURN_IF_ERROR(run.error());
    busy = run.finished_rows() < rows || report.load.referenced_pages > 0;
    if (busy && !cancelled && !watch(run)) {
      cancelled = true;
      SFI_RETURN_IF_ERROR(session_.Send(cancel_all));
    }
  }
  return run;
}

}  // namespace sfi::bench
