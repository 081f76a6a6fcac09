#include "tools/bench/engine_session.h"

#include <algorithm>
#include <variant>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "base/status_macros.h"

namespace sfi::bench {

WorkerOptions BenchOptions(WorkerOptions options, const PolicyList& policies) {
  // The requests must fit the pool, but the model's whole context need not.
  if (options.max_model_len == kModelsOwnLength) options.max_model_len = kLongestThatFits;
  options.prefix_caching = true;
  for (const auto& [name, policy] : policies) options.MakeRoomFor(policy);
  return options;
}

absl::Status EngineSession::Start(const WorkerOptions& options) {
  const auto show_loading = [this](const wire::LoadProgress& load) {
    ShowSometimes(
        absl::StrFormat("Loading weights: %d%%", 100 * load.loaded_bytes / std::max<int64_t>(load.total_bytes, 1)));
  };
  SFI_ASSIGN_OR_RETURN(worker_, WorkerProcess::Spawn(WorkerBesideThisProgram()));
  SFI_ASSIGN_OR_RETURN(limits_, worker_->Start(options, show_loading));
  Show(absl::StrFormat("%s has room for %d tokens", limits_.device_name, int64_t{limits_.num_pages} * kPageTokens));
  return absl::OkStatus();
}

absl::Status EngineSession::Send(wire::Commands commands) {
  const absl::Status sent = worker_->channel().Send(std::move(commands));
  return absl::IsUnavailable(sent) ? absl::OkStatus() : sent;  // NextReport will say how the worker ended
}

absl::StatusOr<wire::StepReport> EngineSession::NextReport() {
  absl::StatusOr<wire::FromWorker> message = worker_->channel().Receive();
  auto* report = message.ok() ? std::get_if<wire::StepReport>(&*message) : nullptr;
  if (report == nullptr) return absl::UnavailableError(absl::StrCat("the worker ", worker_->Stop()));
  return std::move(*report);
}

void EngineSession::Show(const std::string& line) {
  shown_at_ = Clock::now();
  on_progress_(line);
}

void EngineSession::ShowSometimes(const std::string& line) {
  constexpr auto kInterval = std::chrono::seconds(2);
  if (Clock::now() - shown_at_ >= kInterval) Show(line);
}

}  // namespace sfi::bench
