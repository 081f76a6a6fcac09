#include "server/cli/shared_options.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "server/cli/policies.h"
#include "server/cli/values.h"
#include "server/hub/shapes.h"
#include "worker/model/sharding.h"

namespace sfi {
namespace {

constexpr int32_t kMaxLength = 1 << 30;

Option MaxModelLenOption(int32_t& length) {
  return CustomOption("max-model-len", "N",
                      "The most tokens of a request, prompt and output together: the model's context if unset, or "
                      "`auto` for the longest that fits. 128K is 131072, and 128k is 128000.",
                      "", [&length](const std::string& text) {
                        const bool automatic = absl::AsciiStrToLower(text) == "auto" || text == "-1";
                        return Store(automatic ? kLongestThatFits : ParseCount(text, 2, kMaxLength), length);
                      });
}

Option MemoryShareOption(float& share) {
  return CustomOption("gpu-memory-utilization", "SHARE", "The share of its GPU's memory that a worker may use.",
                      absl::StrCat(share),
                      [&share](const std::string& text) { return Store(ParseNumber(text, 0.001, 1), share); });
}

Option OffloadingSizeOption(std::optional<double>& gib) {
  return CustomOption("kv-offloading-size", "GIB",
                      "A worker's host memory for the KV that its pool evicts; 0 is none. With `auto`, GPU workers "
                      "share up to a quarter of the available RAM.",
                      "auto", [&gib](const std::string& text) {
                        gib.reset();
                        if (absl::AsciiStrToLower(text) == "auto") return absl::OkStatus();
                        return Store(ParseNumber(text, 0, 1 << 20), gib.emplace());
                      });
}

Option HubTokenOption(std::string& token) {
  return CustomOption("hf-token", "TOKEN", "For gated and private models, in place of $HF_TOKEN.", "",
                      [&token](const std::string& text) {
                        token = text;
                        absl::StripAsciiWhitespace(&token);
                        if (!token.empty() && std::ranges::all_of(token, absl::ascii_isgraph)) return absl::OkStatus();
                        return absl::InvalidArgumentError("a token must be one word");
                      });
}

}  // namespace

Options ModelOptions(CheckpointRequest& model) {
  Option name = TextOption("model", "MODEL", "A checkpoint's folder, or a Hugging Face id.", model.model);
  name.place = OptionPlace::kPositionalOrFlag;
  return {
      name,
      TextOption("revision", "NAME", "The branch, tag or commit of a Hugging Face id.", model.revision),
      ChoiceOption("load-format", "`dummy` uses random weights, and reads or downloads none.",
                   {"auto", "safetensors", "dummy"}, [&model](size_t choice) { model.weights = choice != 2; }),
      JsonOption("hf-overrides", OptionKind::kSettings, "Merged into the model's config.json, at every depth.",
                 model.config_overrides),
      TextOption("download-dir", "FOLDER", "The cache of downloads, in place of Hugging Face's.", model.download_dir),
      HubTokenOption(model.token),
  };
}

Options EngineOptions(WorkerOptions& worker) {
  static constexpr std::array kDevices = {Device::kAuto, Device::kCuda, Device::kCpu};
  static constexpr std::array kKvTypes = {KvType::kBf16, KvType::kBf16, KvType::kFp8, KvType::kFp8};
  return {
      ChoiceOption("device", "`auto` takes a GPU if there is one.", {"auto", "cuda", "cpu"},
                   [&worker](size_t choice) { worker.device = kDevices.at(choice); }),
      MaxModelLenOption(worker.max_model_len),
      AutoCountOption("max-num-seqs", "The most requests that a worker runs at once.", 1, 1 << 16, worker.max_num_seqs),
      AutoCountOption("max-num-batched-tokens", "The most tokens of one step, prefill and decode together.",
                      kPromptQueries, 1 << 20, worker.max_num_batched_tokens),
      WithAliases({"--device-memory-utilization"}, MemoryShareOption(worker.gpu_memory_utilization)),
      AutoCountOption("num-gpu-blocks-override", "The KV pool of a worker in pages of 16 tokens, on the CPU too.", 1,
                      kMaxLength / kPageTokens, worker.num_pages_override),
      OffloadingSizeOption(worker.kv_offloading_gib),
      ChoiceOption("kv-cache-dtype", "The type of cached keys and values. `auto` is bfloat16, and `fp8` is fp8_e4m3.",
                   {"auto", "bfloat16", "fp8", "fp8_e4m3"},
                   [&worker](size_t choice) { worker.kv_type = kKvTypes.at(choice); }),
      WithAliases({"-tp"}, IntegerOption("tensor-parallel-size",
                                         "The ranks over which each worker splits the model. Each takes a GPU.", 1,
                                         kMaxRanks, worker.tensor_parallel_size)),
      SwitchOption("enable-prefix-caching", "Reuse the KV of earlier prompts that begin the same.",
                   worker.prefix_caching),
      DisablingOption("enforce-eager", "Launch kernels one by one, without CUDA graphs.", worker.cuda_graphs),
      SwitchOption("overlap-selection", "On a GPU, select and pack on a second stream under the next layers.",
                   worker.overlap_selection),
      AutoCountOption("cpu-threads", "The threads of each CPU worker.", 1, 1024, worker.cpu_threads),
  };
}

Option PoliciesOption(NamedPolicies& policies) {
  Option option = CustomOption("policies", "JSON", "Named policies.", "",
                               [&policies](const std::string& json) { return AddPolicies(json, policies); });
  option.kind = OptionKind::kSettings;
  option.place = OptionPlace::kFileOnly;
  return option;
}

Option ApiKeyOption(std::string help, std::vector<std::string>& keys) {
  Option option = ListOption("api-key", "KEY", std::move(help), keys);
  option.variables = {"SFI_API_KEY", "VLLM_API_KEY"};
  option.set = [&keys](const Option::Values& values) {
    keys = values;
    for (std::string& key : keys) {
      absl::StripAsciiWhitespace(&key);  // a secret made from a file usually ends in a newline
      if (key.empty() || !std::ranges::all_of(key, absl::ascii_isprint)) {
        return absl::InvalidArgumentError("a key must be printable ASCII, and not empty");
      }
    }
    return absl::OkStatus();
  };
  return option;
}

Option LogLevelOption() {
  static constexpr std::array kLevels = {spdlog::level::info, spdlog::level::debug, spdlog::level::warn,
                                         spdlog::level::err};
  return ChoiceOption("log-level", "The least that is logged, on stderr.", {"info", "debug", "warning", "error"},
                      [](size_t choice) { spdlog::set_level(kLevels.at(choice)); });
}

bool UseShape(const CheckpointRequest& model, int32_t least_context, WorkerOptions& worker) {
  std::optional<std::string> shape =
      ShapeConfig(model.model, std::max(least_context, worker.max_model_len), model.config_overrides);
  std::error_code ignored;
  if (!shape || std::filesystem::is_directory(model.model, ignored)) return false;
  worker.model_config = *std::move(shape);
  worker.dummy_weights = true;
  return true;
}

absl::Status PrepareModel(const CheckpointRequest& model, WorkerOptions& worker) {
  if (model.model.empty()) {
    return absl::InvalidArgumentError("name a model first: a folder, or a Hugging Face id such as Qwen/Qwen3-4B");
  }
  if (!model.weights && UseShape(model, kShapeContext, worker)) return CheckConfig(worker.model_config, model);
  SFI_ASSIGN_OR_RETURN(Checkpoint checkpoint, ResolveCheckpoint(model));
  worker.model_dir = checkpoint.directory;
  worker.model_config = std::move(checkpoint.config);
  worker.dummy_weights = !model.weights;
  return absl::OkStatus();
}

}  // namespace sfi
