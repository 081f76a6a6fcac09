#include "server/cli/bench_command.h"

#include <algorithm>
#include <cstdio>
#include <memory>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "common/status_context.h"
#include "common/status_macros.h"
#include "server/bench/grid.h"
#include "server/cli/json_output.h"
#include "server/cli/policies.h"
#include "server/cli/shared_options.h"
#include "server/cli/values.h"
#include "server/hub/shapes.h"

namespace sfi {
namespace {

constexpr int32_t kMaxRows = 1 << 16;
constexpr int32_t kMaxContext = 1 << 22;
constexpr int32_t kMaxSteps = 1 << 20;
constexpr int32_t kDefaultContext = 8192;

struct BenchSettings {
  CheckpointRequest model;
  bench::Grid grid;  // its cases are at first only those of --case
  std::vector<int32_t> rows;
  std::vector<int32_t> contexts;
  std::vector<std::string> policy_names = {"fast", "dense"};
  NamedPolicies policies = ServerOptions().policies;
  std::string json_path;
};

absl::StatusOr<int32_t> ParseRows(const std::string& text) {
  return text == "max" ? bench::kMostRowsThatFit : ParseInteger(text, 1, kMaxRows);
}
absl::StatusOr<int32_t> ParseContext(const std::string& text) { return ParseCount(text, 1, kMaxContext); }
absl::StatusOr<std::string> ParseName(const std::string& text) { return text; }

absl::StatusOr<bench::Case> ParseCase(const std::string& text) {
  const size_t times = text.rfind('x');
  if (times == std::string::npos) {
    return absl::InvalidArgumentError(absl::StrCat("expected ROWSxCONTEXT, such as 3x128K, but got '", text, "'"));
  }
  bench::Case size;
  SFI_ASSIGN_OR_RETURN(size.rows, ParseRows(text.substr(0, times)));
  SFI_ASSIGN_OR_RETURN(size.context, ParseContext(text.substr(times + 1)));
  return size;
}

// Its items may be separated by spaces or commas, or the flag may be repeated.
template <typename Item>
Option ItemsOption(const char* name, const char* value_name, const char* help, const char* default_text,
                   absl::StatusOr<Item> (*parse)(const std::string&), std::vector<Item>& target) {
  return {.name = name,
          .value_name = value_name,
          .help = help,
          .default_text = default_text,
          .kind = OptionKind::kList,
          .set = [parse, &target](const Option::Values& values) {
            target.clear();
            for (const std::string& value : values) {
              for (const auto item : absl::StrSplit(value, ',')) {
                SFI_RETURN_IF_ERROR(Store(parse(std::string(item)), target.emplace_back()));
              }
            }
            return target.empty() ? absl::InvalidArgumentError("the list is empty") : absl::OkStatus();
          }};
}

Option NumberOption(std::string name, std::string help, double least, double most, float& target) {
  return CustomOption(std::move(name), "X", std::move(help), absl::StrCat(target),
                      [=, &target](const std::string& text) { return Store(ParseNumber(text, least, most), target); });
}

Options GridOptions(BenchSettings& settings) {
  bench::Workload& workload = settings.grid.workload;
  return {
      ItemsOption("rows", "N", "How many requests decode together. `max` is the most that fit.", "1 4", ParseRows,
                  settings.rows),
      ItemsOption("context", "N", "The prompt of each row, in tokens.", "8K", ParseContext, settings.contexts),
      ItemsOption("case", "ROWSxCONTEXT", "Cases such as 3x128K, in place of --rows by --context or after them.", "",
                  ParseCase, settings.grid.cases),
      ItemsOption("policy", "NAME", "fast, exact, paper, dense, or one from the file.", "fast dense", ParseName,
                  settings.policy_names),
      PoliciesOption(settings.policies),
      IntegerOption("steps", "Timed steps, in each of which every row decodes.", 1, kMaxSteps, workload.steps),
      IntegerOption("warmup-steps", "Steps before those.", 1, kMaxSteps, workload.warmup_steps),
      IntegerOption("slow-every", "Each row meets a boundary token once in this many steps.", 1, kMaxSteps,
                    workload.slow_every),
      SwitchOption("stagger", "Rows meet their boundaries in turn. With --no-stagger, all in the same step.",
                   workload.stagger),
      NumberOption("acceptance", "Under `exact`, the chance that a draft stands. It is forced, as the text is noise.",
                   0, 1, workload.sampling.forced_acceptance),
      NumberOption("temperature", "Of the sampler, which runs although the output is forced. 0 is greedy.", 0, 100,
                   workload.sampling.temperature),
      IntegerOption("top-k", "Of the sampler. 0 keeps all tokens.", 0, INT32_MAX, workload.sampling.top_k),
      NumberOption("top-p", "Of the sampler.", 0.0001, 1, workload.sampling.top_p),
      JsonOutputOption("Also write the results here, after each case.", settings.json_path),
  };
}

// Cases of one context come together, so that they share their prompts.
void AddRowsByContexts(BenchSettings& settings) {
  if (settings.rows.empty() && settings.contexts.empty() && !settings.grid.cases.empty()) return;
  if (settings.rows.empty()) settings.rows = {1, 4};
  if (settings.contexts.empty()) settings.contexts = {kDefaultContext};
  std::vector<bench::Case> cases;
  for (const int32_t context : settings.contexts) {
    for (const int32_t rows : settings.rows) cases.push_back({.rows = rows, .context = context});
  }
  settings.grid.cases.insert(settings.grid.cases.begin(), cases.begin(), cases.end());
}

absl::Status PrepareShapeOrCheckpoint(const CheckpointRequest& model, bench::Grid& grid) {
  grid.model = model.model;
  return UseShape(model, grid.ContextNeeded(), grid.worker) ? absl::OkStatus() : PrepareModel(model, grid.worker);
}

absl::Status Run(BenchSettings& settings) {
  bench::Grid& grid = settings.grid;
  AddRowsByContexts(settings);
  for (const std::string& name : settings.policy_names) {
    const absl::StatusOr<Policy> policy = FindPolicy(settings.policies, name);
    SFI_RETURN_IF_ERROR(At("--policy", policy.status()));
    grid.policies.emplace_back(name, *policy);
  }
  SFI_RETURN_IF_ERROR(PrepareShapeOrCheckpoint(settings.model, grid));
  SFI_RETURN_IF_ERROR(TryJsonOutput(settings.json_path));

  bench::Report latest;
  bench::GridCallbacks callbacks;
  callbacks.on_progress = [](const std::string& line) { absl::FPrintF(stderr, "%s\n", line); };
  callbacks.on_result = [&](const bench::Report& report) {
    latest = report;
    return WriteJsonOutput(settings.json_path, FormatJson(report));
  };
  const absl::Status status = RunGrid(grid, callbacks);
  if (!latest.results.empty()) absl::PrintF("%s", FormatTable(latest));
  SFI_RETURN_IF_ERROR(status);
  const bool any_ran = std::ranges::any_of(latest.results, [](const auto& result) { return result.skipped.empty(); });
  return any_ran ? absl::OkStatus() : absl::ResourceExhaustedError("no case fits");
}

}  // namespace

Command BenchCommand() {
  auto settings = std::make_shared<BenchSettings>();
  Options options = ModelOptions(settings->model);
  options.front().help += absl::StrCat(" Or a shape with random weights: ", kShapeNames, ".");
  Append(options, GridOptions(*settings));
  Append(options, EngineOptions(settings->grid.worker));
  // Decoding is timed from cached prompts, so the cache cannot be turned off.
  std::erase_if(options, [](const Option& option) { return option.name == "enable-prefix-caching"; });
  return {.name = "bench",
          .description = "Measure decode and prefill speed over rows, contexts and policies.",
          .options = std::move(options),
          .reads_config_file = true,
          .run = [settings] { return Run(*settings); }};
}

}  // namespace sfi
