#pragma once

#include <memory>
#include <memory_resource>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/cpu/lazy_memory.h"
#include "kernels/cpu/packed_matrix.h"
#include "worker/model/model_weights.h"

namespace sfi {

struct CpuMlpWeights {
  PackedMatrix gate_up, down;
};

// Vectors are floats of bf16 precision, and empty if the architecture lacks them.
struct CpuLayerWeights {
  std::vector<float> attention_norm, qkv_bias, query_norm, key_norm, mlp_norm;
  PackedMatrix qkv, output;
  CpuMlpWeights mlp;  // unless there are experts
  PackedMatrix router;
  std::vector<CpuMlpWeights> experts;
};

struct CpuWeights {
  LazyMemory memory;
  std::unique_ptr<std::pmr::monotonic_buffer_resource> arena;  // over `memory`; holds the matrices
  PackedMatrix embedding;
  std::vector<CpuLayerWeights> layers;
  std::vector<float> final_norm;
  PackedMatrix lm_head;  // shares the embedding's words if the two are tied
};

// FP8 is scaled and rounded to bf16. The checkpoint's pages are released as they have been copied.
absl::StatusOr<CpuWeights> LoadCpuWeights(const ModelWeights& source, ThreadPool& threads,
                                          const LoadProgressCallback& on_progress);

}  // namespace sfi
