#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/model/model_config.h"

namespace sfi {

// Names what the CPU executor can do with this model and these ranks, and the CUDA executor cannot.
inline absl::Status CheckCudaSupport(const ModelConfig& config, int32_t ranks) {
  std::vector<std::string> lacking;
  if (config.experts.count > 0) lacking.emplace_back("a mixture of experts");
  if (config.fp8_weights) lacking.emplace_back("an FP8 checkpoint");
  if (ranks > 1) lacking.emplace_back("--tensor-parallel-size above 1");
  if (lacking.empty()) return absl::OkStatus();
  return absl::UnimplementedError(
      absl::StrCat("the CUDA executor does not support ", absl::StrJoin(lacking, " or "), "; only --device cpu does"));
}

}  // namespace sfi
