#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/model_config.h"

namespace sfi {

enum class StoredType : int32_t { kBf16, kFp16, kFp32, kRandom };

// A row-major matrix, or a vector as one row. One that the architecture lacks has no elements.
struct WeightTensor {
  StoredType type = StoredType::kBf16;
  int64_t rows = 0;
  int64_t columns = 0;
  const std::byte* data = nullptr;  // into a mapped file, perhaps unaligned; null for kRandom
  // kRandom: element i is random_center + RandomWeight(random_key, i), from kernels/common/random_weight.h.
  uint64_t random_key = 0;
  float random_center = 0;

  int64_t size() const { return rows * columns; }
};

// Writes elements [first, first + out.size()) as bf16 bit patterns, rounded to nearest.
void ReadAsBf16(const WeightTensor& tensor, int64_t first, std::span<uint16_t> out);

// Matrices are [outputs, inputs].
struct LayerWeights {
  WeightTensor attention_norm, query, key, value, query_bias, key_bias, value_bias, query_norm, key_norm, output;
  WeightTensor mlp_norm, gate, up, down;
};

// Every tensor of a model, with shapes checked against its config. Nothing is read until an executor copies it.
struct ModelWeights {
  WeightTensor embedding;
  std::vector<LayerWeights> layers;
  WeightTensor final_norm;
  WeightTensor lm_head;                 // no elements if the embeddings are tied
  std::shared_ptr<const void> mapping;  // keeps the files mapped

  int64_t NumElements() const;
};

absl::StatusOr<ModelWeights> OpenCheckpoint(const std::filesystem::path& directory, const ModelConfig& config);

// For `--load-format dummy`. The values are the same on every run and device.
ModelWeights RandomWeights(const ModelConfig& config);

// Called by an executor as it copies weights.
using LoadProgressCallback = std::function<void(int64_t loaded_bytes, int64_t total_bytes)>;

}  // namespace sfi
