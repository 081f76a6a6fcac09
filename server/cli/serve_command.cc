#include "server/cli/serve_command.h"

#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <memory>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/status_macros.h"
#include "server/app/serve.h"
#include "server/cli/json_log.h"
#include "server/cli/serve_options.h"
#include "server/core/served_model.h"
#include "server/hub/download_progress.h"
#include "server/pool/worker_process.h"

namespace sfi {
namespace {

// How this program was called, in a form that a shell takes.
std::string ThisProgram() {
  const std::string name = program_invocation_name;
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("/._-+", c); };
  return std::ranges::all_of(name, plain) ? name : "'" + absl::StrReplaceAll(name, {{"'", R"('\'')"}}) + "'";
}

// Where a client on this machine reaches a port that listens on `address`.
std::string Reachable(const std::string& address) {
  return absl::StartsWith(address, "0.0.0.0:") || absl::StartsWith(address, "[::]:")
             ? "localhost" + address.substr(address.rfind(':'))
             : address;
}

void PrintReady(const ServerOptions& options, const ReadyServer& ready) {
  const std::string scheme = options.ports.uses_tls() ? "https://" : "http://";
  const std::string http = scheme + Reachable(ready.http_address);
  const std::string command =
      options.serves_grpc && ready.has_chat_template && ready.has_tokenizer && !options.ports.uses_tls()
          ? absl::StrCat(ThisProgram(), " chat --target ", Reachable(ready.grpc_address),
                         options.api_keys.empty() ? "" : " --api-key KEY", " 'Why is the sky blue?'")
          : absl::StrCat("curl ", http, "/v1/models",
                         options.api_keys.empty() ? "" : " -H 'Authorization: Bearer KEY'");
  std::string grpc = options.serves_grpc ? ready.grpc_address : "off";
  if (ready.grpc_port_moved) absl::StrAppend(&grpc, " (", options.grpc_port, " is in use)");
  absl::PrintF("Serving %s on %s, with up to %d tokens a request and the %s policy.\n",
               options.served_model_names.front(), ready.limits.device_name, ready.limits.max_model_len,
               options.default_policy);
  absl::PrintF("  gRPC: %s\n  HTTP: %s\n        An OpenAI client's base URL is %s/v1\n", grpc,
               scheme + ready.http_address, http);
  const int64_t host_tokens = int64_t{ready.limits.num_host_pages} * kPageTokens;
  absl::PrintF("  KV:   %d tokens a worker%s\n  Try:  %s\n", int64_t{ready.limits.num_pages} * kPageTokens,
               host_tokens > 0 ? absl::StrFormat(", and up to %d more in host memory", host_tokens) : "", command);
  static_cast<void>(std::fflush(stdout));
}

// Only a worker can see the GPUs.
absl::Status AskWhetherItFits(const ServerOptions& server) {
  WorkerOptions options = server.worker;
  options.num_workers = server.num_workers;
  options.check_only = true;
  SFI_ASSIGN_OR_RETURN(const std::unique_ptr<WorkerProcess> worker,
                       WorkerProcess::Spawn(WorkerBesideThisProgram(), server.json_logs));
  return worker->Start(options).status();
}

// Finds what a start would refuse in all that comes before the weights, such as the tokenizer.
absl::Status CheckBeforeDownload(const ServerOptions& server) {
  SFI_RETURN_IF_ERROR(AskWhetherItFits(server));
  return ServedModel::Load(server).status();
}

void LogFlagsWithoutEffect(const FlagsWithoutEffect& without_effect) {
  const auto format = [](std::string* line, const auto& group) {
    absl::StrAppend(line, absl::StrJoin(group.second, ", "), " (", group.first, ")");
  };
  if (!without_effect.empty()) spdlog::warn("No effect: {}", absl::StrJoin(without_effect, "; ", format));
}

absl::Status Run(ServeSettings& settings) {
  // Until Serve takes over. A container's first process ignores the signals that it does not handle.
  for (const int signal : {SIGTERM, SIGINT}) {
    static_cast<void>(std::signal(signal, [](int received) { _exit(128 + received); }));
  }
  if (settings.server.json_logs) LogAsJson();
  LogFlagsWithoutEffect(settings.without_effect);
  settings.before_download = CheckBeforeDownload;
  SFI_RETURN_IF_ERROR(PrepareToServe(settings));

  using Clock = std::chrono::steady_clock;
  ServeCallbacks callbacks;
  callbacks.on_load_progress = [shown = Clock::now()](int64_t loaded, int64_t total) mutable {
    if (Clock::now() - shown < std::chrono::seconds(2)) return;
    shown = Clock::now();
    spdlog::info("Loading weights: {} of {}", FormatBytes(loaded), FormatBytes(total));
  };
  callbacks.on_ready = [&](const ReadyServer& ready) { PrintReady(settings.server, ready); };
  return Serve(settings.server, callbacks);
}

}  // namespace

Command ServeCommand() {
  auto settings = std::make_shared<ServeSettings>();
  Command command = DescribeServe(*settings);
  command.run = [settings] { return Run(*settings); };
  return command;
}

}  // namespace sfi
