#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace sfi {

enum class QuantFormat : uint8_t {
  kNone,
  kFp8,  // e4m3, whichever tool wrote it
  // The others have 4 bits. int4_tensor.cc has their layouts.
  kAwq,
  kGptq,
  kGptqV2,
  kPackQuantized,  // of compressed-tensors
  kMxfp4,          // gpt-oss's, only for its experts
};

inline constexpr int64_t kFp8Block = 128;
inline constexpr int64_t kWholeAxis = int64_t{1} << 30;  // a block size beyond any matrix's

// How a quantised matrix is stored. It has a scale for each block, and for the part blocks at its edges.
struct QuantScheme {
  QuantFormat format = QuantFormat::kNone;
  int64_t block_rows = kFp8Block;  // 1 at 4 bits, where a block is called a group
  int64_t block_columns = kFp8Block;
  bool has_zero_points = false;  // without them a 4-bit matrix's are all 8
  bool act_order = false;        // a tensor says which group each column belongs to

  bool is_int4() const { return format != QuantFormat::kNone && format != QuantFormat::kFp8; }
  bool operator==(const QuantScheme&) const = default;
};

// What a config.json's quantization_config says.
struct Quantization {
  QuantScheme scheme{};
  std::string method;  // its quant_method
  // Which of the layers' projections are quantised: see ModuleSet. These only serve to size a model from its config,
  // and for random weights. In a checkpoint the file decides.
  std::vector<std::string> targets;  // empty for all
  std::vector<std::string> exempt;
};

}  // namespace sfi
