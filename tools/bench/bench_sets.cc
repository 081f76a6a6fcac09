#include "tools/bench/bench_sets.h"

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/cli/shared_options.h"
#include "server/cli/values.h"
#include "server/core/sampling_rules.h"
#include "server/core/served_model.h"
#include "server/text/boundary_tokens.h"
#include "tools/bench/prompts/replay.h"
#include "tools/eval/cases.h"
#include "tools/report/json_output.h"
#include "worker/model/model_config.h"

namespace sfi {
namespace {

bool AnyVerifies(const bench::PolicyList& policies) {
  return std::ranges::any_of(policies, [](const auto& named) { return named.second.Verifies(); });
}

absl::Status ResolvePlanSampling(const SamplingChoices& choices, const SamplingParams& defaults, int32_t vocab_size,
                                 BenchSetSettings& settings) {
  SamplingParams& sampling = settings.plan.sampling;
  SFI_ASSIGN_OR_RETURN(sampling, ResolveSampling(choices, defaults));
  if (sampling.top_k >= vocab_size) sampling.top_k = 0;
  sampling.seed = settings.seed;
  return absl::OkStatus();
}

// The file has the format of `sfi eval --prompts`.
absl::Status ReadPrompts(const BenchSetSettings& settings, const ServedModel& model, const std::string& path,
                         const std::string& text, bench::PromptSet& set) {
  SFI_ASSIGN_OR_RETURN(std::vector<eval::Case> cases,
                       eval::ParsePromptFile(model, path, text, settings.max_tokens, settings.seed));
  for (eval::Case& item : cases) {
    SFI_RETURN_IF_ERROR(At(item.name, model.CheckTokens("the prompt", item.prompt)));
    TokenRequest request{.prompt = std::move(item.prompt),
                         .max_tokens = std::min(item.max_tokens, settings.max_tokens),
                         .stop_tokens = model.defaults.end_tokens,
                         .sampling = settings.plan.sampling,
                         .logit_biases = model.defaults.suppression};
    request.sampling.seed = item.seed;
    set.prompts.push_back({item.name, item.task, std::move(request)});
  }
  return absl::OkStatus();
}

absl::Status PlanPrompts(BenchSetSettings& settings, const CheckpointRequest& checkpoint,
                         const SamplingChoices& sampling) {
  bench::SetPlan& plan = settings.plan;
  std::vector<std::string> texts;  // before the model, which may have to be downloaded
  for (const std::string& path : settings.prompt_paths) {
    SFI_RETURN_IF_ERROR(At("--prompts", Store(ReadTextFile(path), texts.emplace_back())));
    const std::string name = std::filesystem::path(path).stem();
    if (std::ranges::count(plan.sets, name, &bench::PromptSet::name) > 0) {
      return absl::InvalidArgumentError(absl::StrCat("--prompts: two files would both make a set named ", name));
    }
    plan.sets.push_back({.name = name});
  }
  if (WorkerOptions shape; UseShape(checkpoint, /*least_context=*/1, shape)) {
    return absl::InvalidArgumentError("--prompts needs a checkpoint, as a named shape has no tokenizer: see --replay");
  }
  SFI_RETURN_IF_ERROR(PrepareModel(checkpoint, plan.worker));
  SFI_ASSIGN_OR_RETURN(const ServedModel model, ServedModel::Load({.worker = plan.worker}));
  if (!model.tokenizer) return absl::FailedPreconditionError("the model has no tokenizer.json, which --prompts needs");
  plan.worker.boundary_tokens = BoundaryTokens(*model.tokenizer);
  std::erase_if(plan.worker.boundary_tokens, [&](int32_t token) { return token >= model.vocab_size; });
  SFI_RETURN_IF_ERROR(ResolvePlanSampling(sampling, model.defaults.sampling, model.vocab_size, settings));
  for (size_t i = 0; i < texts.size(); ++i) {
    SFI_RETURN_IF_ERROR(ReadPrompts(settings, model, settings.prompt_paths[i], texts[i], plan.sets[i]));
  }
  return absl::OkStatus();
}

absl::Status PlanReplay(BenchSetSettings& settings, const CheckpointRequest& model, const SamplingChoices& sampling,
                        const std::vector<int32_t>& contexts) {
  bench::SetPlan& plan = settings.plan;
  std::string text;
  SFI_RETURN_IF_ERROR(At("--replay", Store(ReadTextFile(settings.replay_path), text)));
  SFI_ASSIGN_OR_RETURN(const std::vector<bench::RecordedReply> record, bench::ParseRecord(settings.replay_path, text));
  if (!UseShape(model, bench::ContextNeeded(record, contexts), plan.worker)) {
    SFI_RETURN_IF_ERROR(PrepareModel(model, plan.worker));
  }
  SFI_ASSIGN_OR_RETURN(const ModelConfig config, ParseModelConfig(plan.worker.model_config));
  SFI_RETURN_IF_ERROR(ResolvePlanSampling(sampling, {}, config.vocab_size, settings));
  absl::StatusOr<bench::Replay> replay = bench::MakeReplay(record, {.contexts = contexts,
                                                                    .vocab_size = config.vocab_size,
                                                                    .sampling = plan.sampling,
                                                                    .needs_drafts = AnyVerifies(plan.policies)});
  SFI_RETURN_IF_ERROR(At(settings.replay_path, replay.status()));
  plan.replayed = true;
  plan.sets = std::move(replay->sets);
  plan.worker.boundary_tokens = std::move(replay->boundary_tokens);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBenchSets(BenchSetSettings settings, const CheckpointRequest& model, const SamplingChoices& sampling,
                          const std::vector<int32_t>& contexts, const std::string& json_path) {
  const std::string& record_path = settings.record_path;
  if (!record_path.empty() && !AnyVerifies(settings.plan.policies)) {
    return absl::InvalidArgumentError("--record needs a --policy that drafts, such as exact");
  }
  settings.plan.model = model.model;
  SFI_RETURN_IF_ERROR(settings.replay_path.empty() ? PlanPrompts(settings, model, sampling)
                                                   : PlanReplay(settings, model, sampling, contexts));
  SFI_RETURN_IF_ERROR(TryJsonOutput(json_path));
  SFI_RETURN_IF_ERROR(WriteOutput("--record", record_path, "", /*append=*/true));

  bench::SetReport latest;
  bool has_recorded = false;  // an earlier record is kept until there is a reply to replace it
  bench::SetCallbacks callbacks;
  callbacks.on_progress = [](const std::string& line) { absl::FPrintF(stderr, "%s\n", line); };
  callbacks.on_result = [&](const bench::SetReport& report) {
    latest = report;
    return WriteJsonOutput(json_path, FormatJson(report));
  };
  callbacks.on_reply = [&](const bench::RecordedReply& reply) {
    if (record_path.empty()) return absl::OkStatus();
    return WriteOutput("--record", record_path, FormatRecordLine(reply), /*append=*/std::exchange(has_recorded, true));
  };
  const absl::Status status = RunSets(std::move(settings.plan), callbacks);
  if (!latest.results.empty()) absl::PrintF("%s", FormatTable(latest));
  return status;
}

}  // namespace sfi
