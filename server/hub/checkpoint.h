#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace sfi {

struct Checkpoint {
  std::filesystem::path directory;  // absolute
  std::string config;               // the text of config.json, overrides applied; ParseModelConfig accepts it
};

struct CheckpointRequest {
  std::string model;              // a folder, or else a Hugging Face id
  std::string revision = "main";  // of an id: a branch, a tag or a commit
  std::string config_overrides;   // a JSON object that is merged into config.json, or empty
  bool weights = true;
  bool tokenizer = true;
  std::string quantization;  // the quant_method that --quantization demands, or empty
  std::string download_dir;  // the cache; empty: the environment's
  std::string token;         // empty: the environment's
  // May refuse the model by its other files, before weights are downloaded. Not called if the cache has the weights.
  // May be empty.
  std::function<absl::Status(const Checkpoint&)> before_download;
};

// Refuses the text of a config.json that cannot be served, or is not what `request` asks for.
absl::Status CheckConfig(const std::string& config, const CheckpointRequest& request);

// Finds a model, and downloads what the Hugging Face cache lacks of it, with progress on stderr. A model that cannot be
// served is refused before its weights are fetched. Reads the environment: see hub_settings.h.
absl::StatusOr<Checkpoint> ResolveCheckpoint(const CheckpointRequest& request);

// The same for a tokenizer and its chat template alone. Gives their folder, which needs no config.json.
absl::StatusOr<std::filesystem::path> ResolveTokenizer(const CheckpointRequest& request);

}  // namespace sfi
