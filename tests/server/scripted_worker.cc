// Stands in for sfi-worker, to bring about at a known moment what a real one does rarely.
#include "tests/server/scripted_worker.h"

#include <filesystem>
#include <set>
#include <variant>

#include "wire/channel.h"

namespace sfi {
namespace {

RequestUpdate Answer(const TokenRequest& request) {
  const OutputToken token{.token = 'a', .top_logprobs = std::vector<TokenLogprob>(request.sampling.top_logprobs)};
  if (request.prompt[0] == kOneTokenAndWait) return {.id = request.id, .cached_tokens = 0, .tokens = {token}};
  if (request.prompt[0] == kFail) {
    return {.id = request.id, .finish = FinishReason::kError, .error = absl::InternalError("NaN logits")};
  }
  return {.id = request.id, .tokens = {token}};
}

int Run() {
  wire::WorkerChannel channel(wire::kWorkerDescriptor);
  const auto options = std::get<WorkerOptions>(channel.Receive().value());
  const std::filesystem::path folder = options.model_dir;
  const Device device = std::filesystem::exists(folder / kNoGpu) ? Device::kCpu : Device::kCuda;
  if (std::filesystem::exists(folder / kRefuseToStart) || (options.device == Device::kCuda && device == Device::kCpu)) {
    channel.Send(wire::StartFailure{absl::ResourceExhaustedError("no room")}).IgnoreError();
    return 1;
  }
  channel.Send(WorkerLimits{.device = device, .num_pages = 10'000, .max_model_len = 100'000, .max_num_seqs = 4})
      .IgnoreError();

  const auto report = [&](const RequestUpdate& update) {
    channel.Send(wire::StepReport{.updates = {update}}).IgnoreError();
  };
  std::set<RequestId> waiting;
  for (auto message = channel.Receive(); message.ok(); message = channel.Receive()) {
    const auto& commands = std::get<wire::Commands>(*message);
    for (const TokenRequest& request : commands.add) {
      if (request.prompt[0] == kCrash) return 1;
      if (request.prompt[0] == kOneTokenAndWait) waiting.insert(request.id);
      RequestUpdate update = Answer(request);
      if (request.prompt[0] == kAnswer) {
        for (int32_t sent = 1; sent < request.max_tokens; ++sent) report(update);
        update.finish = FinishReason::kLength;
      }
      report(update);
    }
    for (const RequestId id : commands.cancel) {
      if (waiting.erase(id) > 0) report({.id = id, .finish = FinishReason::kCancelled});
    }
  }
  return 0;
}

}  // namespace
}  // namespace sfi

int main() { return sfi::Run(); }  // NOLINT(bugprone-exception-escape): a test that breaks the protocol should abort
