#pragma once

#include <memory>
#include <memory_resource>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "base/lazy_memory.h"
#include "kernels/cpu/packed_matrix.h"
#include "worker/model/joined_layer.h"

namespace sfi {

struct CpuMlpWeights {
  PackedMatrix gate_up, down;
  Activation activation = Activation::kSilu;  // with any other, gate_up is a plain matrix
  std::vector<float> gate_up_bias, down_bias;
};

struct CpuLayerWeights : JoinedLayer<std::vector<float>, std::vector<float>, PackedMatrix> {
  std::vector<CpuMlpWeights> mlps;  // the layer's one MLP, or its experts
  std::optional<CpuMlpWeights> shared_expert;
};

struct CpuWeights {
  LazyMemory memory;
  std::unique_ptr<std::pmr::monotonic_buffer_resource> arena;  // over `memory`; holds the matrices
  PackedMatrix embedding;
  std::vector<CpuLayerWeights> layers;
  std::vector<float> final_norm;
  PackedMatrix lm_head;  // shares the embedding's words if the two are tied
};

// Quantised weights are scaled and rounded to bf16. The checkpoint's pages are released as they have been copied.
absl::StatusOr<CpuWeights> LoadCpuWeights(const ModelConfig& config, const ModelWeights& source, ThreadPool& threads,
                                          const LoadProgressCallback& on_progress);

}  // namespace sfi
