// Does what `sfi serve ARGUMENTS` does before it starts workers, downloads included, and prints the outcome as JSON.
// With the one argument `--table`, prints the defaults of the options that --help shows instead, and with
// `--spellings` the name and the aliases of every option.
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "server/cli/serve_options.h"

template <>
struct nlohmann::adl_serializer<std::optional<double>> {
  static void to_json(json& target, const std::optional<double>& value) { target = value ? json(*value) : json(); }
  static void from_json(const json& source, std::optional<double>& value) { value = source.get<double>(); }
};

namespace sfi {

NLOHMANN_JSON_SERIALIZE_ENUM(Device, {{Device::kAuto, "auto"}, {Device::kCuda, "cuda"}, {Device::kCpu, "cpu"}})
NLOHMANN_JSON_SERIALIZE_ENUM(KvType, {{KvType::kBf16, "bf16"}, {KvType::kFp8, "fp8"}})
NLOHMANN_JSON_SERIALIZE_ENUM(Allocation, {{Allocation::kEven, "even"},
                                          {Allocation::kPyramid, "pyramid"},
                                          {Allocation::kAdaptive, "adaptive"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Policy, sparse, anchored, summary, trail, allocation, layer_cap, sink, selected,
                                   recent, echo_pages, min_gap, max_gap, reach, prior_clip, nms, exclusivity, memory,
                                   max_drafts, always_draft, prefill_share, prefill_floor, prefill_tail)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerOptions, model_dir, model_config, dummy_weights, device, cpu_threads,
                                   max_model_len, max_num_seqs, max_num_batched_tokens, gpu_memory_utilization, kv_type,
                                   num_pages_override, prefix_caching, cuda_graphs, overlap_selection,
                                   tensor_parallel_size, kv_offloading_gib)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(GenerationChoices, folder, neutral_sampling, overrides)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(PortRules, max_connections, idle_timeout_s)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(ServerOptions, host, ports, json_logs, http_port, grpc_port, worker, num_workers,
                                   served_model_names, policies, default_policy, chat_template,
                                   default_chat_template_kwargs, api_keys, max_queued_requests, worker_stall_timeout_s,
                                   shutdown_timeout_s, root_path, access_log, unlogged_paths, tokenizer_dir, generation)

}  // namespace sfi

int main(int argc, char** argv) {
  spdlog::set_default_logger(spdlog::stderr_logger_st("sfi"));
  sfi::ServeSettings settings;
  const sfi::Command command = sfi::DescribeServe(settings);
  std::vector<std::string> arguments(argv, argv + argc);
  arguments.front() = command.name;

  if (arguments.back() == "--table") {
    nlohmann::json defaults;
    for (const sfi::Option& option : command.options) {
      if (!option.hidden) defaults[option.name] = option.default_text;
    }
    std::cout << defaults << "\n";
    return 0;
  }
  if (arguments.back() == "--spellings") {
    nlohmann::json spellings;
    for (const sfi::Option& option : command.options) {
      spellings.push_back("--" + option.name);
      for (const std::string& alias : option.aliases) spellings.push_back(alias);
    }
    std::cout << spellings << "\n";
    return 0;
  }

  const absl::StatusOr<const sfi::Command*> parsed = sfi::ParseCommandLine({&command, 1}, arguments);
  if (parsed.ok() && *parsed == nullptr) return 0;
  const absl::Status status = parsed.ok() ? sfi::PrepareToServe(settings) : parsed.status();
  if (!status.ok()) {
    std::cerr << "sfi: " << status.message() << "\n";
    return 1;
  }
  nlohmann::json outcome = settings.server;
  if (settings.server.seed) outcome["seed"] = *settings.server.seed;
  if (!settings.without_effect.empty()) outcome["without_effect"] = settings.without_effect;
  std::cout << outcome.dump(1) << "\n";
  return 0;
}
