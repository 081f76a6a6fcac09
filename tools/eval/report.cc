#include "tools/eval/report.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace sfi::eval {
namespace {

using Json = nlohmann::ordered_json;
using Cells = std::vector<std::string>;

// A policy can lose only the answers that dense has.
constexpr double kLeastTellingShare = 0.4;

constexpr size_t kFirstPolicyRow = 2;

struct Row {
  std::string task;
  std::string policy;
  Summary summary;
  std::optional<Estimate> loss_ratio;  // to the first policy
};

Cells RowNames(const Plan& plan) {
  Cells names = {kDenseRow, kNoiseFloorRow};
  for (const auto& [name, policy] : plan.policies) names.push_back(name);
  return names;
}

// Each task's rows, and then those of all cases together.
std::vector<Row> RowsOf(const Plan& plan, const Report& report) {
  Cells tasks;
  for (const auto& [index, result] : report.cases) {
    if (std::ranges::count(tasks, result.task) == 0) tasks.push_back(result.task);
  }
  if (tasks.size() > 1) tasks.emplace_back(kAllTasks);
  const Cells names = RowNames(plan);
  std::vector<Row> rows;
  for (const std::string& task : tasks) {
    std::vector<const CaseResult*> cases;
    for (const auto& [index, result] : report.cases) {
      if (task == kAllTasks || task == result.task) cases.push_back(&result);
    }
    for (size_t i = 0; i < names.size(); ++i) {
      const bool has_ratio = i > 0 && i != kFirstPolicyRow && !plan.policies.empty();
      rows.push_back(
          {task, names[i], Summarize(cases, i), has_ratio ? LossRatio(cases, i, kFirstPolicyRow) : std::nullopt});
    }
  }
  return rows;
}

std::string Text(const std::optional<Estimate>& estimate, double scale, int digits) {
  if (!estimate) return "-";
  const auto fixed = [&](double value) { return absl::StrFormat("%.*f", digits, value * scale); };
  if (!estimate->interval) return fixed(estimate->value);
  const auto [low, high] = *estimate->interval;
  return absl::StrCat(fixed(estimate->value), " [", fixed(low), ", ", fixed(high), "]");
}

std::string Text(const Count& count) {
  return count.whole == 0 ? "-" : absl::StrCat(count.part, "/", count.whole, " ", Text(count.Share(), 100, 0));
}

std::string Text(std::optional<double> share) { return share ? Text(Estimate{*share}, 100, 1) : "-"; }

// An empty line of cells is a blank line.
std::string Align(const std::vector<Cells>& lines) {
  std::vector<int> widths(lines.front().size());
  for (const Cells& cells : lines) {
    for (size_t i = 0; i < cells.size(); ++i) widths[i] = std::max(widths[i], static_cast<int>(cells[i].size()) + 2);
  }
  std::string text;
  for (const Cells& cells : lines) {
    for (size_t i = 0; i + 1 < cells.size(); ++i) absl::StrAppendFormat(&text, "%-*s", widths[i], cells[i]);
    absl::StrAppend(&text, cells.empty() ? "" : cells.back(), "\n");
  }
  return text;
}

std::string Reads(const Summary& summary) {
  return summary.fast_step_tokens ? absl::StrFormat("%.0f", *summary.fast_step_tokens) : "-";
}

// Over all cases, which are the last rows. Empty if there is nothing to lose, or no policy to lose it.
std::string Losses(const Plan& plan, const std::vector<Row>& rows) {
  if (plan.policies.empty() || rows.back().summary.kept.whole == 0) return "";
  std::vector<Cells> lines = {
      {"of dense's answers", "lost %", "times " + plan.policies.front().first + "'s loss", "right %", "fast reads"}};
  for (const Row& row : std::span(rows).last(plan.policies.size() + 1)) {
    lines.push_back({row.policy, Text(row.summary.kept.Rest()), Text(row.loss_ratio, 1, 2), Text(row.summary.right),
                     Reads(row.summary)});
  }
  return "\n" + Align(lines);
}

bool HasFastSteps(const Plan& plan, const std::string& name) {
  return std::ranges::any_of(plan.policies,
                             [&](const auto& named) { return named.first == name && named.second.sparse; });
}

template <typename Value>
Json JsonOf(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

Json JsonOf(const std::optional<Estimate>& estimate) {
  return estimate ? Json{{"value", estimate->value}, {"interval", JsonOf(estimate->interval)}} : Json();
}

Json JsonOf(const Count& count) {
  Json json = JsonOf(count.Share());
  if (count.whole > 0) json.update({{"count", count.part}, {"of", count.whole}});
  return json;
}

Json JsonOf(const Policy& policy) {
  const auto gap = [](int32_t steps) { return steps == kNever ? Json("never") : Json(steps); };
  return {{"sparse", policy.sparse},
          {"sink", policy.sink},
          {"selected", policy.selected},
          {"recent", policy.recent},
          {"echo_pages", policy.echo_pages},
          {"anchored", policy.anchored},
          {"summary", policy.summary},
          {"min_gap", gap(policy.min_gap)},
          {"max_gap", gap(policy.max_gap)},
          {"prior_clip", policy.prior_clip},
          {"nms", policy.nms},
          {"reach", policy.reach},
          {"exclusivity", policy.exclusivity},
          {"memory", policy.memory},
          {"trail", policy.trail},
          {"allocation", kAllocationNames[static_cast<size_t>(policy.allocation)]},
          {"layer_cap", policy.layer_cap},
          {"max_drafts", policy.max_drafts},
          {"always_draft", policy.always_draft},
          {"prefill_share", policy.prefill_share},
          {"prefill_floor", policy.prefill_floor},
          {"prefill_tail", policy.prefill_tail}};
}

Json JsonOf(const Row& row) {
  const Summary& summary = row.summary;
  Json quarters = Json::array();
  for (const Count& quarter : summary.quarters) {
    quarters.push_back(quarter.whole > 0 ? Json(static_cast<double>(quarter.part) / quarter.whole) : Json());
  }
  return {{"task", row.task},
          {"policy", row.policy},
          {"cases", summary.cases},
          {"steps", summary.steps},
          {"agreement", JsonOf(summary.agreement)},
          {"agreement_by_quarter", quarters},
          {"kl", JsonOf(summary.kl)},
          {"right", JsonOf(summary.right)},
          {"kept", JsonOf(summary.kept)},
          {"loss_ratio", JsonOf(row.loss_ratio)},
          {"same_outputs", summary.same_outputs},
          {"slow_share", JsonOf(summary.slow_share)},
          {"kv_read_share", JsonOf(summary.kv_read_share)},
          {"fast_step_tokens", JsonOf(summary.fast_step_tokens)}};
}

Json JsonOf(const CaseResult& result, const Cells& names) {
  Json json = {{"task", result.task},
               {"name", result.name},
               {"target", result.target.empty() ? Json() : Json(result.target)},
               {"prompt_tokens", result.prompt_tokens},
               {"max_tokens", result.max_tokens},
               {"answers", result.answers}};
  for (size_t i = 0; i < names.size(); ++i) {
    const Outcome& outcome = result.outcomes[i];
    const int32_t steps = outcome.total_steps();
    json["policies"][names[i]] = {{"steps", steps},
                                  {"agreed", outcome.total_agreed()},
                                  {"kl", steps > 0 ? Json(outcome.kl / steps) : Json()},
                                  {"right", outcome.right},
                                  {"same_output", outcome.same_output},
                                  {"output", JsonOf(outcome.output)}};
  }
  return json;
}

}  // namespace

std::string FormatTable(const Plan& plan, const Report& report) {
  std::vector<Cells> figures = {{"task", "policy", "cases", "agreement %", "KL", "right %", "kept %", "same", "slow %",
                                 "KV read %", "fast reads"}};
  std::vector<Cells> drift = {{"drift: agreement % in quarter", "1", "2", "3", "4"}};
  std::string warnings;
  const std::vector<Row> rows = RowsOf(plan, report);
  for (const auto& [task, policy, summary, loss_ratio] : rows) {
    const bool is_dense = policy == kDenseRow;
    if (is_dense && figures.size() > 1) figures.emplace_back();
    figures.push_back({task, policy, absl::StrCat(summary.cases), Text(summary.agreement, 100, 1),
                       Text(summary.kl, 1, 4), Text(summary.right), is_dense ? "-" : Text(summary.kept),
                       absl::StrCat(summary.same_outputs), Text(summary.slow_share), Text(summary.kv_read_share),
                       Reads(summary)});
    if (task == "drift" && !is_dense && plan.teacher_forcing) {
      drift.push_back({policy});
      for (const Count& quarter : summary.quarters) drift.back().push_back(Text(quarter.Share(), 100, 1));
    }
    if (is_dense && task != kAllTasks && summary.right.part < kLeastTellingShare * summary.right.whole) {
      absl::StrAppend(&warnings, "Note: dense has only ", summary.right.part, " of ", summary.right.whole,
                      " answers right on ", task,
                      ", so `kept` says little there. Use a stronger model, shorter prompts or an easier --task.\n");
    }
    if (HasFastSteps(plan, policy) && task != kAllTasks && summary.slow_share.value_or(1) == 1) {
      absl::StrAppend(&warnings, "Note: ", policy, " took no fast step on ", task,
                      ", so that row says nothing about sparsity. Use longer prompts, or a lower --budget.\n");
    }
  }
  return absl::StrCat(
      absl::StrFormat("%s on %s, seed %d%s, %d of %d cases\n\n", plan.model, report.limits.device_name, plan.seed,
                      report.code_checksum ? ", code " + *report.code_checksum : "", report.cases.size(),
                      report.planned_cases),
      Align(figures), drift.size() > 1 ? "\n" + Align(drift) : "", Losses(plan, rows),
      "\nagreement, KL: against dense, at each step of dense's own output. Brackets are 95% intervals over cases.\n"
      "right, kept: answers given when running free, of all and of those that dense gave.\n"
      "same: cases whose whole output is dense's. fast reads: KV tokens in a fast step.\n"
      "noise floor: full attention, computed another way.\n",
      warnings);
}

std::string FormatJson(const Plan& plan, const Report& report) {
  Json json = {{"model", plan.model},
               {"random_weights", plan.worker.dummy_weights},
               {"device", report.limits.device == Device::kCuda ? "cuda" : "cpu"},
               {"device_name", report.limits.device_name},
               {"complete", report.cases.size() == report.planned_cases}};
  json["settings"] = {{"length", plan.length},
                      {"cases", plan.cases},
                      {"tokens", JsonOf(plan.tokens)},
                      {"drift_tokens", plan.drift_tokens},
                      {"seed", plan.seed},
                      {"budget", plan.budget > 0 ? Json(plan.budget) : Json()},
                      {"teacher_forcing", plan.teacher_forcing},
                      {"kv_cache_dtype", plan.worker.kv_type == KvType::kFp8 ? "fp8" : "bfloat16"},
                      {"code", plan.code_folder.empty() ? Json() : Json(plan.code_folder)},
                      {"code_checksum", JsonOf(report.code_checksum)}};
  json["policies"] = Json::object();
  for (const auto& [name, policy] : plan.policies) json["policies"][name] = JsonOf(policy);
  for (const Row& row : RowsOf(plan, report)) json["results"].push_back(JsonOf(row));
  const Cells names = RowNames(plan);
  for (const auto& [index, result] : report.cases) json["cases"].push_back(JsonOf(result, names));
  return json.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
}

}  // namespace sfi::eval
