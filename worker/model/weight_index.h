#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace sfi {

// A checkpoint has the index and the shards that it names, or else the single file.
inline constexpr char kWeightIndexFile[] = "model.safetensors.index.json";
inline constexpr char kSingleWeightFile[] = "model.safetensors";

struct WeightIndex {
  std::map<std::string, std::string> file_of_tensor;
  std::vector<std::string> files;  // sorted, each once; relative paths that cannot leave the checkpoint's folder
};

// Reads the text of a kWeightIndexFile.
absl::StatusOr<WeightIndex> ParseWeightIndex(std::string_view json);

}  // namespace sfi
