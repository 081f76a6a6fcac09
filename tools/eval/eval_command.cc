#include "tools/eval/eval_command.h"

#include <algorithm>
#include <cstdio>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/cli/policies.h"
#include "server/cli/shared_options.h"
#include "server/cli/values.h"
#include "tools/eval/budget.h"
#include "tools/eval/evaluation.h"
#include "tools/report/json_output.h"

namespace sfi {
namespace {

using Names = std::vector<std::string>;

constexpr int32_t kMaxTokens = 1 << 22;
constexpr int32_t kMaxCases = 10000;

struct EvalSettings {
  CheckpointRequest model;
  eval::Plan plan;
  Names task_names;
  Names policy_names;
  NamedPolicies policies = ServerOptions().policies;
  std::string json_path;
};

Names TaskNames(bool only_default = false) {
  Names names;
  for (const eval::Task& task : eval::Tasks()) {
    if (task.is_default || !only_default) names.emplace_back(task.name);
  }
  return names;
}

// Commas separate names too. Each is kept once.
Names Distinct(const Names& typed) {
  Names names;
  for (const std::string& list : typed) {
    const Names split = absl::StrSplit(list, ',');
    for (const std::string& name : split) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    }
  }
  return names;
}

Option TokensOption(std::string name, std::string help, int32_t least, int32_t& target) {
  return CustomOption(
      std::move(name), "N", std::move(help), target == 0 ? "" : absl::StrCat(target),
      [least, &target](const std::string& text) { return Store(ParseCount(text, least, kMaxTokens), target); });
}

Options PlanOptions(EvalSettings& settings) {
  eval::Plan& plan = settings.plan;
  return {
      ListOption("task", "NAME",
                 absl::StrJoin(TaskNames(), ", ") + ". The first three if unset, or none with --prompts.",
                 settings.task_names),
      TextOption("code", "FOLDER", "Python files for code-edit and code-review. If unset, this project's own.",
                 plan.code_folder),
      TextOption("prompts", "FILE", "JSONL of your own: a `prompt` or `messages` on each line.", plan.prompts_path),
      ListOption("policy", "NAME", "What to compare with dense. If unset: fast, paper and all from the file.",
                 settings.policy_names),
      PoliciesOption(settings.policies),
      TokensOption("budget", "Resize every policy to read this many tokens in a fast step.", 1, plan.budget),
      TokensOption("length", "The prompt of a generated case, in tokens.", 1, plan.length),
      IntegerOption("cases", "Of each task, apart from drift, which has one.", 1, kMaxCases, plan.cases),
      CustomOption(
          "tokens", "N",
          absl::StrFormat("The most output of a case. If unset, %d for thinking, %d for the six tasks before it "
                          "and %d for others.",
                          eval::kThinkingTokens, eval::kAgentTokens, eval::kDefaultTokens),
          "", [&plan](const std::string& text) { return Store(ParseCount(text, 2, kMaxTokens), plan.tokens); }),
      TokensOption("drift-tokens", "The output of the drift task.", 2, plan.drift_tokens),
      IntegerOption("seed", "Of the generated cases, and of sampling.", 0, INT32_MAX, plan.seed),
      SwitchOption("teacher-forcing", "Measure agreement and KL. Without it, only answers are, in less time.",
                   plan.teacher_forcing),
      SecondsOption("time-limit", "Begin no case after this long. 0 is no limit.", 0, plan.time_limit),
      JsonOutputOption("Also write the results and all outputs here, as cases end.", settings.json_path),
  };
}

absl::Status ChooseTasks(EvalSettings& settings) {
  const Names known = TaskNames();
  if (settings.task_names.empty() && settings.plan.prompts_path.empty()) {
    settings.task_names = TaskNames(/*only_default=*/true);
  }
  for (const std::string& name : Distinct(settings.task_names)) {
    const auto found = std::ranges::find(known, name);
    if (found == known.end()) return UnknownName("task", name, known);
    settings.plan.tasks.push_back(&eval::Tasks()[found - known.begin()]);
  }
  return absl::OkStatus();
}

absl::Status ChoosePolicies(EvalSettings& settings) {
  const NamedPolicies built_in = ServerOptions().policies;
  Names names = settings.policy_names.empty() ? Names{"fast", "paper"} : Distinct(settings.policy_names);
  Names left_out;
  for (const auto& [name, policy] : settings.policies) {
    if (built_in.contains(name) || std::ranges::count(names, name) > 0) continue;
    (settings.policy_names.empty() ? names : left_out).push_back(name);
  }
  // A server's file has a `policy` key too, where it only sets the default.
  if (!left_out.empty()) {
    absl::FPrintF(stderr, "Not compared, since --policy or the file's `policy` leaves them out: %s\n",
                  absl::StrJoin(left_out, ", "));
  }
  for (const std::string& name : names) {
    absl::StatusOr<Policy> policy = FindPolicy(settings.policies, name);
    SFI_RETURN_IF_ERROR(At("--policy", policy.status()));
    if (!policy->sparse && !policy->PrefillsSparsely()) continue;  // dense always runs
    if (settings.plan.budget > 0) policy = eval::WithBudget(*policy, settings.plan.budget);
    SFI_RETURN_IF_ERROR(At("--budget: " + name, policy.status()));
    settings.plan.policies.emplace_back(name, *policy);
  }
  return absl::OkStatus();
}

absl::Status ReadCode(eval::Plan& plan) {
  if (std::ranges::none_of(plan.tasks, &eval::Task::reads_code)) {
    return plan.code_folder.empty() ? absl::OkStatus()
                                    : absl::InvalidArgumentError("only the tasks code-edit and code-review read it");
  }
  return Store(ReadCodeFlag(plan.code_folder), plan.code);
}

absl::Status Run(EvalSettings& settings) {
  eval::Plan& plan = settings.plan;
  SFI_RETURN_IF_ERROR(ChooseTasks(settings));
  SFI_RETURN_IF_ERROR(ChoosePolicies(settings));
  SFI_RETURN_IF_ERROR(At("--code", ReadCode(plan)));
  if (!plan.prompts_path.empty()) {
    SFI_RETURN_IF_ERROR(At("--prompts", Store(ReadTextFile(plan.prompts_path), plan.prompts_text)));
  }
  plan.model = settings.model.model;
  SFI_RETURN_IF_ERROR(PrepareModel(settings.model, plan.worker));

  eval::Report report;
  const auto save = [&] {
    return report.cases.empty() ? absl::OkStatus() : WriteJsonOutput(settings.json_path, FormatJson(plan, report));
  };
  SFI_RETURN_IF_ERROR(TryJsonOutput(settings.json_path));
  const auto show = [](const std::string& line) { absl::FPrintF(stderr, "%s\n", line); };
  absl::Status status = Evaluate(plan, report, show, save);
  if (!report.cases.empty()) absl::PrintF("%s", FormatTable(plan, report));
  status.Update(save());
  return status;
}

}  // namespace

Command EvalCommand() {
  auto settings = std::make_shared<EvalSettings>();
  Options options = ModelOptions(settings->model);
  Append(options, PlanOptions(*settings));
  Append(options, EngineOptions(settings->plan.worker));
  // The policies share each case's prefill through the cache.
  std::erase_if(options, [](const Option& option) { return option.name == "enable-prefix-caching"; });
  return {.name = "eval",
          .description = "Measure how far each policy's output is from dense attention's.",
          .options = std::move(options),
          .reads_config_file = true,
          .run = [settings] { return Run(*settings); }};
}

}  // namespace sfi
