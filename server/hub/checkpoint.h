#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "absl/status/statusor.h"

namespace sfi {

struct CheckpointRequest {
  std::string model;              // a folder, or else a Hugging Face id
  std::string revision = "main";  // of an id: a branch, a tag or a commit
  std::string config_overrides;   // a JSON object that is merged into config.json, or empty
  bool weights = true;
  // May refuse the model by its config, before weights are downloaded. Not called if the cache has them. May be empty.
  std::function<absl::Status(const std::string& config)> before_download;
};

struct Checkpoint {
  std::filesystem::path directory;  // absolute
  std::string config;               // the text of config.json, overrides applied; ParseModelConfig accepts it
};

// Finds a model, and downloads what the Hugging Face cache lacks of it, with progress on stderr. A model that cannot be
// served is refused before its weights are fetched. Reads the environment: see hub_settings.h.
absl::StatusOr<Checkpoint> ResolveCheckpoint(const CheckpointRequest& request);

}  // namespace sfi
