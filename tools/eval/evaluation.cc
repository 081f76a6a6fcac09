#include "tools/eval/evaluation.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <optional>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/host_resources.h"
#include "base/status_macros.h"
#include "server/text/boundary_tokens.h"
#include "tools/eval/budget.h"
#include "tools/eval/runner.h"

namespace sfi::eval {
namespace {

constexpr auto kProgressInterval = std::chrono::seconds(5);
constexpr auto kSaveInterval = std::chrono::seconds(1);
constexpr int kRunPerSave = 20;  // a large report is saved less often, so that saving takes 5% of the time at most

using Ticker = std::function<void(const std::string&)>;  // what is going on now; may be called at every step

struct Order {
  const Task* task;
  int32_t index;
  int32_t length;
  int32_t tokens;
};

// Tasks take turns, so that a run that is cut short has some of each.
absl::StatusOr<std::vector<Order>> OrdersOf(const Plan& plan, int32_t context) {
  std::vector<Order> orders;
  for (int32_t index = 0; index < plan.cases; ++index) {
    for (const Task* task : plan.tasks) {
      if (task->is_drift && index > 0) continue;
      const int32_t tokens = task->is_drift ? plan.drift_tokens : plan.tokens.value_or(task->tokens);
      const int32_t length = task->is_drift ? std::min(plan.length, context - tokens) : plan.length;
      if (length + tokens > context || length < std::min(plan.length, context / 2)) {
        return absl::InvalidArgumentError(absl::StrFormat("--length %d and --%s %d do not fit the context of %d tokens",
                                                          plan.length, task->is_drift ? "drift-tokens" : "tokens",
                                                          tokens, context));
      }
      orders.push_back({task, index, length, tokens});
    }
  }
  return orders;
}

// On all cores, since each case is tokenized several times while the device waits.
absl::Status AddGeneratedCases(const Plan& plan, const ServedModel& model, const Codebase* code, const Ticker& status,
                               std::vector<Case>& cases) {
  SFI_ASSIGN_OR_RETURN(const std::vector<Order> orders, OrdersOf(plan, model.limits.max_model_len));
  std::vector<absl::StatusOr<Case>> written(orders.size());
  std::atomic<size_t> next = 0;
  const auto write = [&](bool reports) {
    for (size_t i = next++; i < orders.size(); i = next++) {
      const auto& [task, index, length, tokens] = orders[i];
      if (reports) status(absl::StrCat("Writing ", task->name, " ", index + 1));
      written[i] = GenerateCase(model, *task, code, plan.seed, index, length, tokens);
      if (!written[i].ok()) next = orders.size();  // every earlier one has been taken, so the first error is a real one
    }
  };
  {
    std::vector<std::jthread> helpers(UsableCores() - 1);
    for (std::jthread& helper : helpers) helper = std::jthread(write, /*reports=*/false);
    write(/*reports=*/true);
  }
  for (absl::StatusOr<Case>& item : written) {
    SFI_RETURN_IF_ERROR(item.status());
    cases.push_back(*std::move(item));
  }
  return absl::OkStatus();
}

WorkerOptions WorkerOptionsFor(const Plan& plan, const ServedModel& model, const Tokenizer& tokenizer) {
  WorkerOptions options = plan.worker;
  // The cases must fit, but the model's whole context need not.
  if (options.max_model_len == kModelsOwnLength) options.max_model_len = kLongestThatFits;
  options.prefix_caching = true;
  // No case comes back once it has ended, and each prefill would wait while an old one was copied out.
  options.kv_offloading_gib = options.kv_offloading_gib.value_or(0);
  options.boundary_tokens = BoundaryTokens(tokenizer);
  std::erase_if(options.boundary_tokens, [&](int32_t token) { return token >= model.vocab_size; });
  options.max_packed_pages = kNoiseFloorPackedPages;
  for (const auto& [name, policy] : plan.policies) options.MakeRoomFor(policy);
  return options;
}

}  // namespace

absl::Status Evaluate(const Plan& plan, Report& report, const std::function<void(const std::string&)>& on_progress,
                      const std::function<absl::Status()>& save) {
  using Clock = std::chrono::steady_clock;
  const Clock::time_point start = Clock::now();
  Clock::time_point shown = start;
  const auto show = [&](const std::string& line) {
    shown = Clock::now();
    on_progress(absl::StrFormat("%4.0f s  %s", std::chrono::duration<double>(shown - start).count(), line));
  };
  const Ticker status = [&](const std::string& line) {
    if (Clock::now() - shown >= kProgressInterval) show(line);
  };

  SFI_ASSIGN_OR_RETURN(ServedModel model, ServedModel::Load({.worker = plan.worker}));
  if (!model.tokenizer) return absl::FailedPreconditionError("the model has no tokenizer.json, which the cases need");
  const WorkerOptions options = WorkerOptionsFor(plan, model, *model.tokenizer);
  std::vector<Case> cases;
  if (!plan.prompts_path.empty()) {  // before the weights, so that a bad line costs no wait
    SFI_ASSIGN_OR_RETURN(cases, ParsePromptFile(model, plan.prompts_path, plan.prompts_text,
                                                plan.tokens.value_or(kDefaultTokens), plan.seed));
  }
  std::optional<Codebase> code;
  if (std::ranges::any_of(plan.tasks, &Task::reads_code)) {
    SFI_ASSIGN_OR_RETURN(code, CodebaseFor(*model.tokenizer, plan.code));
  }
  SFI_ASSIGN_OR_RETURN(const std::unique_ptr<WorkerProcess> worker, WorkerProcess::Spawn(WorkerBesideThisProgram()));
  SFI_ASSIGN_OR_RETURN(model.limits,
                       worker->Start(options, [&](const wire::LoadProgress&) { status("Loading weights"); }));
  SFI_RETURN_IF_ERROR(AddGeneratedCases(plan, model, code ? &*code : nullptr, status, cases));

  report = {.limits = model.limits, .planned_cases = cases.size()};
  if (code) report.code_checksum = absl::StrFormat("%016x", code->checksum);
  const auto may_begin = [&] {
    return plan.time_limit == 0 || Clock::now() - start < std::chrono::duration<double>(plan.time_limit);
  };
  size_t saved_cases = 0;
  Clock::time_point next_save = start;
  const auto on_step = [&](int64_t prefilled, int64_t decoded) {
    status(absl::StrFormat("%d of %d cases done, %d tokens prefilled, %d decoded", report.cases.size(), cases.size(),
                           prefilled, decoded));
    const Clock::time_point now = Clock::now();
    if (saved_cases == report.cases.size() || now < next_save) return absl::OkStatus();
    saved_cases = report.cases.size();
    absl::Status saved = save();
    next_save = now + std::max<Clock::duration>(kSaveInterval, kRunPerSave * (Clock::now() - now));
    return saved;
  };
  const auto add_result = [&](size_t index, std::vector<Outcome> outcomes) {
    const Case& item = cases[index];
    report.cases[index] = {.task = item.task,
                           .name = item.name,
                           .target = item.target,
                           .prompt_tokens = static_cast<int32_t>(item.prompt.size()),
                           .max_tokens = item.max_tokens,
                           .answers = item.answers,
                           .outcomes = std::move(outcomes)};
  };
  show(absl::StrFormat("Running %d cases on %s", cases.size(), model.limits.device_name));
  SFI_RETURN_IF_ERROR(Runner(plan, model, *worker).Run(cases, {may_begin, on_step, add_result}));
  show(report.cases.size() == cases.size() ? absl::StrFormat("All %d cases done", cases.size())
                                           : absl::StrFormat("%d of %d cases done: --time-limit left the others out",
                                                             report.cases.size(), cases.size()));
  return absl::OkStatus();
}

}  // namespace sfi::eval
