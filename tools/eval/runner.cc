#include "tools/eval/runner.h"

#include <algorithm>
#include <span>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "tools/eval/budget.h"

namespace sfi::eval {
namespace {

constexpr size_t kOpeningTokens = 4;  // enough for "<think>\n", however it is split

std::vector<int32_t> IdsOf(const std::vector<OutputToken>& tokens) {
  std::vector<int32_t> ids;
  ids.reserve(tokens.size());
  for (const OutputToken& token : tokens) ids.push_back(token.token);
  return ids;
}

}  // namespace

absl::Status Runner::Run(const std::vector<Case>& cases, const Callbacks& callbacks) {
  for (const Case& item : cases) SFI_RETURN_IF_ERROR(At(item.name, CheckFits(item)));
  int64_t prefilled = 0;
  int64_t decoded = 0;
  for (;;) {
    if (next_case_ == 0 || callbacks.may_begin()) Admit(cases);
    if (trials_.empty()) return absl::OkStatus();
    SFI_RETURN_IF_ERROR(Submit());
    absl::StatusOr<wire::FromWorker> message = worker_.channel().Receive();
    auto* step = message.ok() ? std::get_if<wire::StepReport>(&*message) : nullptr;
    if (step == nullptr) return absl::UnavailableError(absl::StrCat("the worker ", worker_.Stop()));
    if (step->load.preemptions > 0) {
      return absl::ResourceExhaustedError("the KV pool ran short, and a preemption would distort the figures");
    }
    prefilled += step->prefill_tokens;
    for (RequestUpdate& update : step->updates) {
      decoded += std::ssize(update.tokens);
      SFI_RETURN_IF_ERROR(Record(update, callbacks));
    }
    SFI_RETURN_IF_ERROR(callbacks.on_step(prefilled, decoded));
  }
}

Runner::Trial Runner::TrialOf(const Case& item) const {
  const auto prompt_length = static_cast<int32_t>(item.prompt.size());
  const int32_t length = prompt_length + item.max_tokens;
  Trial trial{.item = &item, .shared_pages = std::max(prompt_length - kPromptQueries, 0) / kPageTokens};
  const auto add_row = [&](const Policy& policy) {
    const int32_t context = PagesFor(length) - (policy.PrefillsSparsely() ? 0 : trial.shared_pages);
    trial.rows.push_back({policy, context + (policy.SelectsAt(length) ? policy.MaxPackedPages() : 0)});
  };
  add_row(kDensePolicy);
  add_row(NoiseFloorPolicy(prompt_length));
  for (const auto& [name, policy] : plan_.policies) add_row(policy);
  trial.outcomes.resize(trial.rows.size());
  return trial;
}

absl::Status Runner::CheckFits(const Case& item) const {
  SFI_RETURN_IF_ERROR(model_.CheckTokens("prompt", item.prompt));
  const WorkerLimits& limits = model_.limits;
  if (std::ssize(item.prompt) + item.max_tokens > limits.max_model_len) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%d tokens of prompt and %d of output do not fit the context of %d", item.prompt.size(),
                        item.max_tokens, limits.max_model_len));
  }
  const Trial trial = TrialOf(item);
  const int32_t pages = trial.shared_pages + std::ranges::max(trial.rows, {}, &Row::pages).pages;
  if (pages <= limits.num_pages) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "it needs %d pages for its prompt and one policy's own, and the KV pool has %d", pages, limits.num_pages));
}

// A case that would need more than the pool has all of it, and its rows take turns.
int64_t Runner::ReservedPages(const Trial& trial) const {
  int64_t pages = trial.shared_pages;
  for (const Row& row : trial.rows) pages += row.is_done ? 0 : row.pages;
  return std::min<int64_t>(pages, model_.limits.num_pages);
}

void Runner::Admit(const std::vector<Case>& cases) {
  int64_t rows = 0;
  int64_t pages = 0;
  for (const auto& [index, trial] : trials_) {
    rows += std::ranges::count(trial.rows, false, &Row::is_done);
    pages += ReservedPages(trial);
  }
  for (; next_case_ < cases.size() && rows < model_.limits.max_num_seqs; ++next_case_) {
    Trial trial = TrialOf(cases[next_case_]);
    rows += std::ssize(trial.rows);
    pages += ReservedPages(trial);
    if (pages > model_.limits.num_pages) return;
    if (plan_.teacher_forcing) {
      trial.waiting.push_back({.case_index = next_case_});
    } else {  // the worker holds the others back until dense's prefill is in the cache
      for (size_t row = 0; row < trial.rows.size(); ++row) {
        trial.waiting.push_back({.case_index = next_case_, .row = row, .stage = Stage::kFree});
      }
    }
    trials_.emplace(next_case_, std::move(trial));
  }
}

absl::Status Runner::Submit() {
  wire::Commands commands;
  for (auto& [index, trial] : trials_) {
    while (!trial.waiting.empty()) {
      const int32_t pages = trial.rows[trial.waiting.front().row].pages;
      if (trial.shared_pages + trial.running_pages + pages > model_.limits.num_pages) break;
      trial.running_pages += pages;
      commands.add.push_back(RequestOf(trial, trial.waiting.front()));
      jobs_.emplace(next_id_++, std::move(trial.waiting.front()));
      trial.waiting.pop_front();
    }
  }
  if (commands.add.empty()) return absl::OkStatus();
  const absl::Status sent = worker_.channel().Send(std::move(commands));
  return absl::IsUnavailable(sent) ? absl::OkStatus() : sent;  // if the worker has gone, the next Receive says how
}

TokenRequest Runner::RequestOf(const Trial& trial, const Job& job) const {
  const Case& item = *trial.item;
  TokenRequest request{.id = next_id_,
                       .prompt = item.prompt,
                       .max_tokens = item.max_tokens,
                       .stop_tokens = model_.defaults.end_tokens,
                       .sampling = {.temperature = item.temperature,
                                    .min_tokens = item.min_tokens,
                                    .top_logprobs = job.stage == Stage::kFree ? 0 : kMaxTopLogprobs,
                                    .seed = item.seed},
                       .logit_biases = model_.defaults.suppression,
                       .policy = trial.rows[job.row].policy,
                       // Or its later requests would queue behind the prefills of later cases.
                       .priority = static_cast<int32_t>(job.case_index)};
  if (job.stage == Stage::kForced) {
    request.forced_tokens = IdsOf(trial.dense);
    request.max_tokens = static_cast<int32_t>(trial.dense.size());
  }
  return request;
}

absl::Status Runner::Record(RequestUpdate& update, const Callbacks& callbacks) {
  Job& job = jobs_.at(update.id);
  const size_t case_index = job.case_index;
  Trial& trial = trials_.at(case_index);
  SFI_RETURN_IF_ERROR(At(trial.item->name, update.error));
  for (OutputToken& token : update.tokens) job.tokens.push_back(std::move(token));
  if (!update.finish) return absl::OkStatus();

  SFI_RETURN_IF_ERROR(At(trial.item->name, Conclude(trial, job)));
  trial.running_pages -= trial.rows[job.row].pages;
  trial.rows[job.row].is_done = std::ranges::count(trial.waiting, job.row, &Job::row) == 0;
  jobs_.erase(update.id);
  if (!std::ranges::all_of(trial.rows, &Row::is_done)) return absl::OkStatus();
  if (!plan_.teacher_forcing) {
    for (Outcome& outcome : trial.outcomes) outcome.same_output = outcome.output == trial.outcomes.front().output;
  }
  callbacks.on_case(case_index, std::move(trial.outcomes));
  trials_.erase(case_index);
  return absl::OkStatus();
}

// Takes the figures of a finished job, and queues the jobs that follow from it.
absl::Status Runner::Conclude(Trial& trial, const Job& job) const {
  const Case& item = *trial.item;
  Outcome& outcome = trial.outcomes[job.row];
  if (!plan_.teacher_forcing) outcome = ReadsOf(job.tokens);
  if (job.stage == Stage::kFree) return Score(item, job.tokens, outcome);
  if (job.stage == Stage::kDense) {
    trial.dense = job.tokens;
    for (size_t row = 1; row < trial.rows.size(); ++row) {
      trial.waiting.push_back({.case_index = job.case_index, .row = row, .stage = Stage::kForced});
    }
  }
  outcome = Compare(trial.dense, job.tokens, trial.rows[job.row].policy.PrefillsSparsely());
  // A row that never chose another token than dense's needs no run to show what it would write.
  if (outcome.same_output) return Score(item, trial.dense, outcome);
  if (!item.answers.empty()) {
    trial.waiting.push_back({.case_index = job.case_index, .row = job.row, .stage = Stage::kFree});
  }
  return absl::OkStatus();
}

absl::Status Runner::Score(const Case& item, const std::vector<OutputToken>& tokens, Outcome& outcome) const {
  std::vector<int32_t> ids = IdsOf(tokens);
  SFI_ASSIGN_OR_RETURN(std::string text, model_.Decode(ids, /*skip_special_tokens=*/true));
  std::string judged = text;
  if (item.thinks) {
    // Some templates open the reasoning themselves, and its tags may be special tokens.
    const std::span opening = std::span(item.prompt).last(std::min(item.prompt.size(), kOpeningTokens));
    ids.insert(ids.begin(), opening.begin(), opening.end());
    SFI_ASSIGN_OR_RETURN(const std::string tagged, model_.Decode(ids, /*skip_special_tokens=*/false));
    judged = AfterReasoning(tagged);
  }
  for (const std::string& answer : item.answers) outcome.right.push_back(HoldsAnswer(judged, answer, item.matching));
  outcome.output = std::move(text);
  return absl::OkStatus();
}

}  // namespace sfi::eval
