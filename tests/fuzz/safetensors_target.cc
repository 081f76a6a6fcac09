#include <algorithm>
#include <filesystem>
#include <span>
#include <vector>

#include "tests/fuzz/targets.h"
#include "worker/model/safetensors.h"
#include "worker/model/weight_index.h"

namespace sfi::fuzz {
namespace {

// Each reading gets an allocation of the file's exact size, so that AddressSanitizer sees a byte too many.
bool CheckFile(std::string_view contents) {
  const std::vector<char> file(contents.begin(), contents.end());
  const std::span bytes = std::as_bytes(std::span(file));
  const auto tensors = ParseSafetensors(bytes);
  if (!tensors.ok()) return RequireClearRefusal(tensors.status());

  const auto* data = bytes.data() + sizeof(uint64_t) + *reinterpret_cast<const uint64_t*>(bytes.data());
  const std::byte* needed = data;
  for (const auto& [name, tensor] : *tensors) {
    const std::byte* end = tensor.bytes.data() + tensor.bytes.size();
    Require(data <= tensor.bytes.data() && tensor.bytes.data() <= end && end <= bytes.data() + bytes.size(),
            "each tensor lies in the data");
    for (const int64_t extent : tensor.shape) Require(extent >= 0, "no extent is negative");
    needed = std::max(needed, end);
  }
  Require(ParseSafetensors({bytes.data(), needed}).ok(), "bytes that no tensor needs do not matter");
  const std::vector<std::byte> cut(bytes.data(), needed - 1);
  Require(ParseSafetensors(cut).status().message().find("cut off") != std::string::npos, "a cut is noticed");
  return true;
}

bool CheckIndex(std::string_view json) {
  const absl::StatusOr<WeightIndex> index = ParseWeightIndex(json);
  if (!index.ok()) return RequireClearRefusal(index.status());
  for (const auto& [tensor, file] : index->file_of_tensor) {
    Require(std::ranges::count(index->files, file) == 1, "each file is listed once");
    const std::string path = (std::filesystem::path("/model") / file).lexically_normal();
    Require(path.starts_with("/model/") && path.find('\0') == std::string::npos, "no file is outside the folder");
  }
  return true;
}

}  // namespace

bool Safetensors(std::string_view input) {
  CheckFile(input);  // its first bytes are then the header's length
  const auto [header, data] = SplitFirstLine(input);
  const uint64_t length = header.size();
  const bool is_index = CheckIndex(header);
  return CheckFile(std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data)) ||
         is_index;
}

}  // namespace sfi::fuzz
