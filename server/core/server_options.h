#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "common/worker_options.h"
#include "kernels/common/policy.h"
#include "server/core/port_rules.h"
#include "server/parse/reply.h"

namespace sfi {

using NamedPolicies = std::map<std::string, Policy, std::less<>>;

// Where the defaults of requests come from.
struct GenerationChoices {
  std::string folder;             // --generation-config; empty: the model's
  bool neutral_sampling = false;  // --generation-config vllm: the file gives only the end tokens
  std::string overrides;          // --override-generation-config: a JSON object's text, or empty
};

// Everything `sfi serve` needs to start. Error messages name the flags given here.
struct ServerOptions {
  std::string host = "127.0.0.1";    // --host
  int32_t http_port = 8000;          // --port; 0 picks a free one
  int32_t grpc_port = 50051;         // --grpc-port; 0 picks a free one
  bool grpc_port_is_default = true;  // so a free port may stand in for it
  bool serves_grpc = true;           // --enable-grpc
  PortRules ports;
  std::string root_path;                    // --root-path: "" or a prefix such as "/llm", which HTTP paths may have
  bool forces_usage = false;                // --enable-force-include-usage
  bool access_log = true;                   // off with --disable-uvicorn-access-log
  std::vector<std::string> unlogged_paths;  // --disable-access-log-for-endpoints

  // Unless the next two name others, `worker.model_dir` is also the folder of the tokenizer, the chat template and
  // generation_config.json. Each may be missing, and the folder may be "" with dummy weights. The server fills in
  // worker_index, num_workers, max_packed_pages, layer_budgets and boundary_tokens.
  WorkerOptions worker;
  std::string tokenizer_dir;  // --tokenizer
  GenerationChoices generation;
  std::optional<uint32_t> seed;  // --seed
  int32_t num_workers = 1;       // --workers
  std::string worker_program;    // the path of sfi-worker; empty: beside this program

  std::vector<std::string> served_model_names;  // not empty; the first labels the metrics
  // All valid.
  NamedPolicies policies = {
      {"dense", kDensePolicy}, {"exact", kExactPolicy}, {"fast", kFastPolicy}, {"paper", kPaperPolicy}};
  std::string default_policy = "exact";             // --policy
  std::string chat_template;                        // --chat-template: a template's text; empty: the checkpoint's
  std::string default_chat_template_kwargs;         // --default-chat-template-kwargs: a JSON object's text, or empty
  std::optional<ToolFormat> tool_format;            // --tool-call-parser; unset: as the template writes calls
  std::optional<ReasoningFormat> reasoning_format;  // --reasoning-parser; unset: the template's

  std::vector<std::string> api_keys;         // --api-key; with none, calls need no key
  std::vector<std::string> allowed_origins;  // --allowed-origins, as browsers write them, or "*"
  int32_t max_queued_requests = 1024;        // --max-queued-requests: accepted beyond what the workers can run at once
  double worker_stall_timeout_s =
      120;                         // --worker-stall-timeout: a worker with work and no step for this long is killed
  double shutdown_timeout_s = 30;  // --shutdown-timeout: how long accepted requests may run after SIGTERM
  bool json_logs = false;          // --log-format

  const std::string& tokenizer_folder() const { return tokenizer_dir.empty() ? worker.model_dir : tokenizer_dir; }
};

}  // namespace sfi
