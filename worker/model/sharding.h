#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "kernels/common/vocabulary_split.h"
#include "worker/model/model_weights.h"

// Tensor parallelism: how a model is split over the ranks of a worker, for every executor. A rank has a run of the
// query heads with their KV heads, a run of the columns of every MLP and expert, and a run of the vocabulary's rows in
// the embedding and the output projection. Norms and routers are whole on all. So the ranks' embeddings, attention
// outputs and MLP outputs add up to the model's, and their logits lie side by side.
namespace sfi {

inline constexpr int32_t kMaxRanks = 64;

// Whether the model can be split over `ranks`. The error names the size that does not divide, and the counts that work.
absl::Status CheckDivides(const ModelConfig& config, int32_t ranks);

// How many neighbouring ranks hold the same KV head, each with a part of its query heads.
inline int32_t KvReplicas(const ModelConfig& config, int32_t ranks) { return Max(ranks / config.num_kv_heads, 1); }

// The sizes of any one rank, if CheckDivides passes. vocab_size stays the model's, since every rank samples.
ModelConfig ShardConfig(ModelConfig config, int32_t ranks);

// A rank's parts of the tensors. Nothing is read.
ModelWeights ShardWeights(const ModelConfig& config, ModelWeights weights, int32_t rank, int32_t ranks);

}  // namespace sfi
