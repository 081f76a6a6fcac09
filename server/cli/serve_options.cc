#include "server/cli/serve_options.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "server/cli/policies.h"
#include "server/cli/shared_options.h"
#include "server/cli/values.h"
#include "server/cli/vllm_options.h"
#include "server/core/generation_defaults.h"
#include "server/hub/files.h"

namespace sfi {
namespace {

absl::StatusOr<std::string> ReadChatTemplate(const std::string& file_or_text) {
  std::error_code error;
  const bool is_jinja = absl::StrContains(file_or_text, "{{") || absl::StrContains(file_or_text, "{%");
  if (is_jinja && !std::filesystem::exists(file_or_text, error)) return file_or_text;
  SFI_ASSIGN_OR_RETURN(std::string text, ReadTextFile(file_or_text));
  if (text.empty()) return absl::InvalidArgumentError(file_or_text + " is empty");
  return text;
}

// The names are vLLM's.
Option ToolCallParserOption(std::optional<ToolFormat>& target) {
  using enum ToolFormat;
  static constexpr std::array<std::optional<ToolFormat>, 10> kFormats = {
      std::nullopt, kHermes, kQwenXml, kQwenXml, kLlama3, kMistral, kGlm, kGlm, kHarmony, kGemma};
  return ChoiceOption(
      "tool-call-parser", "The format of the model's tool calls; auto follows the chat template.",
      {"auto", "hermes", "qwen3_coder", "qwen3_xml", "llama3_json", "mistral", "glm45", "glm47", "openai", "gemma4"},
      [&target](size_t choice) { target = kFormats.at(choice); });
}

Option ReasoningParserOption(std::optional<ReasoningFormat>& target) {
  using enum ReasoningFormat;
  static constexpr std::array<std::optional<ReasoningFormat>, 7> kFormats = {std::nullopt, kThink, kThink, kThink,
                                                                             kThink,       kGemma, kNone};
  return ChoiceOption("reasoning-parser", "Splits reasoning from content; auto follows the chat template.",
                      {"auto", "qwen3", "deepseek_r1", "glm45", "openai_gptoss", "gemma4", "none"},
                      [&target](size_t choice) { target = kFormats.at(choice); });
}

Option PemOption(std::string name, std::string help, std::string& target) {
  return CustomOption(std::move(name), "FILE", std::move(help), "", [&target](const std::string& path) {
    SFI_ASSIGN_OR_RETURN(target, ReadTextFile(path));
    return target.empty() ? absl::InvalidArgumentError(path + " is empty") : absl::OkStatus();
  });
}

// In the form that browsers send: in lower case, and with neither a final slash nor the scheme's usual port.
absl::StatusOr<std::string> ReadOrigin(absl::string_view text) {
  std::string lower = absl::AsciiStrToLower(absl::StripSuffix(text, "/"));
  if (lower == "*" || lower == "null") return lower;
  const std::vector<std::string> parts = absl::StrSplit(lower, "://");
  if (parts.size() != 2 || parts[0].empty() || parts[1].empty() ||
      parts[1].find_first_of("/*?#@") != std::string::npos) {
    return absl::InvalidArgumentError(
        absl::StrCat("expected * or an origin such as http://localhost:3000, but got '", text, "'"));
  }
  if (parts[0] == "http") return std::string{absl::StripSuffix(lower, ":80")};
  return parts[0] == "https" ? std::string{absl::StripSuffix(lower, ":443")} : lower;
}

Option AllowedOriginsOption(std::vector<std::string>& origins) {
  Option option =
      ListOption("allowed-origins", "ORIGIN", "Web pages that may call the HTTP port, or * for all.", origins);
  option.set = [&origins](const Option::Values& values) {
    for (const std::string& value : values) {
      // vLLM takes them as one JSON list. Origins hold no quotes, commas or spaces, so splitting reads it.
      const bool is_list = value.starts_with('[') && value.ends_with(']');
      const std::string items = is_list ? value.substr(1, value.size() - 2) : value;
      for (const absl::string_view item : absl::StrSplit(items, absl::ByAnyChar("\", \n"), absl::SkipEmpty())) {
        SFI_ASSIGN_OR_RETURN(origins.emplace_back(), ReadOrigin(item));
      }
    }
    return absl::OkStatus();
  };
  return option;
}

constexpr int32_t kLastPort = 65535;

Option GrpcPortOption(ServerOptions& server) {
  return CustomOption("grpc-port", "N", "The gRPC port. 0 picks a free one, and so does the default if it is taken.",
                      absl::StrCat(server.grpc_port), [&server](const std::string& text) {
                        server.grpc_port_is_default = false;
                        return Store(ParseInteger(text, 0, kLastPort), server.grpc_port);
                      });
}

// As "/a/b", or "" for the root. Paths are compared as they are sent, so no character may need escaping.
absl::StatusOr<std::string> ReadUrlPath(absl::string_view text) {
  const std::vector<std::string> segments = absl::StrSplit(text, '/', absl::SkipEmpty());
  const auto is_plain = [](char c) { return absl::ascii_isalnum(c) || absl::StrContains("-._~:@+=", c); };
  std::string path;
  for (const std::string& segment : segments) {
    if (segment == "." || segment == ".." || segment.ends_with(':') || !std::ranges::all_of(segment, is_plain)) {
      return absl::InvalidArgumentError(
          absl::StrCat("expected a URL's path alone, of letters, digits and /-._~:@+=, but got '", text, "'"));
    }
    absl::StrAppend(&path, "/", segment);
  }
  return path;
}

Option RootPathOption(std::string& root_path) {
  Option option = CustomOption("root-path", "PATH", "A prefix that HTTP paths may have, as behind a proxy.", "",
                               [&root_path](const std::string& text) { return Store(ReadUrlPath(text), root_path); });
  option.may_be_empty = true;
  return option;
}

Option UnloggedPathsOption(std::vector<std::string>& paths) {
  Option option = ListOption("disable-access-log-for-endpoints", "PATH",
                             "Paths that the access log leaves out. Commas may part them.", paths);
  option.may_be_empty = true;
  option.set = [&paths](const Option::Values& values) {
    const std::string all = absl::StrJoin(values, ",");
    for (const absl::string_view item : absl::StrSplit(all, absl::ByAnyChar(", "), absl::SkipEmpty())) {
      SFI_ASSIGN_OR_RETURN(const std::string path, ReadUrlPath(item));
      paths.push_back(path.empty() ? "/" : path);
    }
    return absl::OkStatus();
  };
  return option;
}

Option SeedOption(std::optional<uint32_t>& seed) {
  return CustomOption("seed", "N", "Makes the seeds of requests that bring none repeat from run to run.", "",
                      [&seed](const std::string& text) {
                        const double number = ParseNumber(text, 0, UINT32_MAX).value_or(0.5);
                        if (number != std::floor(number)) {
                          return absl::InvalidArgumentError(
                              absl::StrCat("expected a whole number from 0 to ", UINT32_MAX, ", but got '", text, "'"));
                        }
                        seed = static_cast<uint32_t>(number);
                        return absl::OkStatus();
                      });
}

Option GenerationConfigOption(GenerationChoices& generation) {
  return CustomOption(
      "generation-config", "FOLDER",
      "Where generation_config.json is: `auto` for the model's folder. `vllm` takes no sampling defaults from it.",
      "auto", [&generation](const std::string& text) {
        generation.neutral_sampling = text == "vllm";
        if (text == "auto" || text == "vllm") return absl::OkStatus();
        generation.folder = text;
        if (IsFile(std::filesystem::path(text) / "generation_config.json")) return absl::OkStatus();
        return absl::InvalidArgumentError(
            absl::StrCat("expected auto, vllm or a folder with a generation_config.json, but got '", text, "'"));
      });
}

Option GenerationOverridesOption(ServeSettings& settings) {
  std::string& overrides = settings.server.generation.overrides;
  Option option =
      JsonOption("override-generation-config", OptionKind::kSettings,
                 "Sampling defaults that replace the file's. Its max_new_tokens caps every request.", overrides);
  option.set = [store = option.set, &overrides, &settings](const Option::Values& values) {
    SFI_RETURN_IF_ERROR(store(values));
    SFI_ASSIGN_OR_RETURN(const std::vector<std::string> unused, CheckGenerationOverrides(overrides));
    for (const std::string& key : unused) {
      settings.without_effect["not a sampling default"].push_back("--override-generation-config." + key);
    }
    return absl::OkStatus();
  };
  return option;
}

Options TextOptions(ServeSettings& settings) {
  return {
      TextOption("tokenizer", "MODEL", "A folder or id whose tokenizer and chat template replace the model's.",
                 settings.tokenizer),
      TextOption("tokenizer-revision", "NAME", "The tokenizer's branch, tag or commit; --revision if unset.",
                 settings.tokenizer_revision),
      GenerationConfigOption(settings.server.generation),
      GenerationOverridesOption(settings),
      SeedOption(settings.server.seed),
  };
}

Option QuantizationOption(CheckpointRequest& model) {
  const std::vector<std::string> methods = {"none",  "fp8",        "awq",        "gptq", "compressed-tensors",
                                            "mxfp4", "awq_marlin", "gptq_marlin"};
  const auto choose = [&model, methods](size_t choice) {
    // vLLM's names with a suffix choose among its kernels for the same checkpoints.
    model.quantization = choice == 0 ? "" : methods[choice].substr(0, methods[choice].find('_'));
  };
  return WithAliases(
      {"-q"}, ChoiceOption("quantization", "Refuses a checkpoint that is not quantised so already.", methods, choose));
}

Options FrontEndOptions(ServerOptions& server) {
  return {
      TextOption("host", "ADDRESS", "Where both ports listen. 0.0.0.0 lets other machines in.", server.host),
      IntegerOption("port", "The HTTP port. 0 picks a free one.", 0, kLastPort, server.http_port),
      GrpcPortOption(server),
      SwitchOption("enable-grpc", "Open the gRPC port.", server.serves_grpc),
      RootPathOption(server.root_path),
      ApiKeyOption("Calls must bring one of these keys.", server.api_keys),
      AllowedOriginsOption(server.allowed_origins),
      PemOption("ssl-certfile", "A PEM certificate and its chain. Both ports then speak only TLS.",
                server.ports.tls_certificates),
      PemOption("ssl-keyfile", "The certificate's PEM private key.", server.ports.tls_key),
      ListOption("served-model-name", "NAME", "What clients call the model; MODEL if unset. The first labels metrics.",
                 server.served_model_names),
      TextOption("policy", "NAME", "For requests that name none: exact, dense, fast, paper, or one from the file.",
                 server.default_policy),
      PoliciesOption(server.policies),
      CustomOption("chat-template", "FILE", "A Jinja template, as a file or as text, in place of the model's.", "",
                   [&server](const std::string& text) { return Store(ReadChatTemplate(text), server.chat_template); }),
      JsonOption("default-chat-template-kwargs", OptionKind::kJson, "Template variables, which a request can override.",
                 server.default_chat_template_kwargs),
      SwitchOption("enable-force-include-usage", "Every event of a streamed completion has usage.",
                   server.forces_usage),
      ToolCallParserOption(server.tool_format),
      ReasoningParserOption(server.reasoning_format),
      WithAliases({"--data-parallel-size", "-dp"},
                  IntegerOption("workers", "Worker processes, each with its own copy of the model and its own GPU.", 1,
                                256, server.num_workers)),
      IntegerOption("max-queued-requests", "Requests that may wait beyond those that the workers run at once.", 0,
                    1 << 20, server.max_queued_requests),
      IntegerOption("max-connections", "Open connections on each port.", 1, 1 << 20, server.ports.max_connections),
      SecondsOption("idle-timeout", "How long a client may take to send a request, or to read what it is sent.", 1,
                    server.ports.idle_timeout_s),
      SecondsOption("sse-keep-alive-interval",
                    "A stream that has been silent for this long gets a sign of life. 0 sends none.", 0,
                    server.ports.keep_alive_interval_s),
      SecondsOption("worker-stall-timeout", "A worker with work that makes no step for this long is restarted.", 0.1,
                    server.worker_stall_timeout_s),
      SecondsOption("shutdown-timeout", "How long accepted requests may run after SIGTERM.", 0,
                    server.shutdown_timeout_s),
      DisablingOption("disable-uvicorn-access-log", "Log no line for each HTTP request.", server.access_log),
      UnloggedPathsOption(server.unlogged_paths),
      ChoiceOption("log-format", "Log lines as text, or as JSON objects.", {"text", "json"},
                   [&server](size_t choice) { server.json_logs = choice == 1; }),
  };
}

void FindConflicts(const ServeSettings& settings, Problems& problems) {
  const ServerOptions& server = settings.server;
  const auto check = [&](const char* one, const char* other, const absl::Status& status) {
    if (!problems.IsUnread(one) && !problems.IsUnread(other)) problems.Add(status);
  };
  check("policy", "policies", At("--policy", FindPolicy(server.policies, server.default_policy).status()));
  if (server.serves_grpc && server.http_port != 0 && server.http_port == server.grpc_port) {
    check("port", "grpc-port", absl::InvalidArgumentError("--port and --grpc-port are the same: change one"));
  }
  if (server.ports.tls_certificates.empty() != server.ports.tls_key.empty()) {
    check("ssl-certfile", "ssl-keyfile", absl::InvalidArgumentError("TLS needs both --ssl-certfile and --ssl-keyfile"));
  }
  if (settings.local_workers >= 0 && settings.local_workers != server.num_workers) {
    check("workers", "data-parallel-size-local",
          absl::InvalidArgumentError(
              "--data-parallel-size-local must equal --data-parallel-size: a server starts all its workers"));
  }
}

// Unset if the model's own files serve.
std::optional<CheckpointRequest> OtherTokenizer(const ServeSettings& settings) {
  CheckpointRequest request = settings.model;
  if (!settings.tokenizer.empty()) request.model = settings.tokenizer;
  if (!settings.tokenizer_revision.empty()) request.revision = settings.tokenizer_revision;
  if (request.model == settings.model.model && request.revision == settings.model.revision) return std::nullopt;
  return request;
}

}  // namespace

Command DescribeServe(ServeSettings& settings) {
  Options options = ModelOptions(settings.model);
  AcceptVllmLoaders(*std::ranges::find(options, "load-format", &Option::name), settings);
  options.push_back(QuantizationOption(settings.model));
  Append(options, TextOptions(settings));
  Append(options, FrontEndOptions(settings.server));
  Append(options, EngineOptions(settings.server.worker));
  options.push_back(LogLevelOption());
  Append(options, VllmOptions(settings));
  return {.name = "serve",
          .description = "Serve a model.",
          .options = std::move(options),
          .reads_config_file = true,
          .takes_vllm_spellings = true,
          .find_conflicts = [&settings](Problems& problems) { FindConflicts(settings, problems); }};
}

absl::Status PrepareToServe(ServeSettings& settings) {
  Problems problems;
  FindConflicts(settings, problems);
  SFI_RETURN_IF_ERROR(problems.ToStatus());
  ServerOptions& server = settings.server;
  if (server.served_model_names.empty()) server.served_model_names = {settings.model.model};

  const std::optional<CheckpointRequest> tokenizer = OtherTokenizer(settings);
  const auto find_tokenizer = [&] {
    if (!tokenizer || !server.tokenizer_dir.empty()) return absl::OkStatus();
    const absl::Status found = At("--tokenizer", Store(ResolveTokenizer(*tokenizer), server.tokenizer_dir));
    // Its own code would be taken for the hub's answer about the model.
    return found.ok() ? found : absl::FailedPreconditionError(found.message());
  };
  CheckpointRequest model = settings.model;
  model.tokenizer = !tokenizer;
  model.before_download = [&](const Checkpoint& checkpoint) {
    SFI_RETURN_IF_ERROR(find_tokenizer());
    ServerOptions planned = server;
    planned.worker.model_dir = checkpoint.directory;
    planned.worker.model_config = checkpoint.config;
    return settings.before_download ? settings.before_download(planned) : absl::OkStatus();
  };
  SFI_RETURN_IF_ERROR(PrepareModel(model, server.worker));
  return find_tokenizer();
}

}  // namespace sfi
