#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sfi {

struct StoredTensor {
  std::string dtype;
  std::vector<int64_t> shape;
  std::span<const std::byte> bytes;  // inside the file; not yet checked against the dtype and shape
  std::span<const std::byte> file;   // for the caller to set, if the file is mapped
};

// Lists the tensors of a whole safetensors file by name. An error does not name the file.
absl::StatusOr<std::map<std::string, StoredTensor>> ParseSafetensors(std::span<const std::byte> file);

}  // namespace sfi
