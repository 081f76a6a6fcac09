#include "worker/model/sharding.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace sfi {
namespace {

// Empty if there is none.
std::string ObstacleTo(const ModelConfig& config, int32_t ranks) {
  if (ranks == 1) return "";
  if (config.num_heads % ranks != 0) return absl::StrCat("it does not divide ", config.num_heads, " attention heads");
  if (config.num_kv_heads % ranks != 0 && ranks % config.num_kv_heads != 0) {
    return absl::StrCat("it is neither a divisor nor a multiple of ", config.num_kv_heads, " KV heads");
  }
  for (int32_t layer = 0; layer < config.num_layers; ++layer) {
    const bool experts = config.HasExperts(layer);
    const int32_t width = experts ? config.experts.intermediate_size : config.intermediate_size;
    if (width % (ranks * kWidthMultiple) != 0) {
      return absl::StrCat("it does not divide ", experts ? "moe_" : "", "intermediate_size (", width,
                          ") into multiples of ", kWidthMultiple);
    }
  }
  return ranks > config.vocab_size ? "it is more than vocab_size" : "";
}

struct Part {
  int32_t index;
  int32_t count;

  void KeepRows(WeightTensor& tensor) const {
    const auto rows = static_cast<int32_t>(tensor.rows);
    const int32_t first = FirstToken(rows, index, count);
    tensor = tensor.Rows(first, FirstToken(rows, index + 1, count) - first);
  }
  void KeepColumns(WeightTensor& tensor) const {
    tensor = tensor.Columns(tensor.columns / count * index, tensor.columns / count);
  }
  void KeepMlp(WeightTensor& gate, WeightTensor& up, WeightTensor& down) const {
    KeepRows(gate);
    KeepRows(up);
    KeepColumns(down);
  }
};

}  // namespace

absl::Status CheckDivides(const ModelConfig& config, int32_t ranks) {
  const std::string obstacle = ObstacleTo(config, ranks);
  if (obstacle.empty()) return absl::OkStatus();
  std::vector<int32_t> working;
  for (int32_t count = 1; count <= kMaxRanks; ++count) {
    if (ObstacleTo(config, count).empty()) working.push_back(count);
  }
  return absl::InvalidArgumentError(absl::StrCat("--tensor-parallel-size ", ranks, " cannot split this model: ",
                                                 obstacle, "; these sizes can: ", absl::StrJoin(working, ", ")));
}

ModelConfig ShardConfig(ModelConfig config, int32_t ranks) {
  config.num_heads /= ranks;
  config.num_kv_heads = Max(config.num_kv_heads / ranks, 1);
  config.intermediate_size /= ranks;
  config.experts.intermediate_size /= ranks;
  return config;
}

ModelWeights ShardWeights(const ModelConfig& config, ModelWeights weights, int32_t rank, int32_t ranks) {
  const Part own{rank, ranks};
  const int32_t replicas = KvReplicas(config, ranks);
  const Part kv{rank / replicas, ranks / replicas};
  own.KeepRows(weights.embedding);
  own.KeepRows(weights.lm_head);
  for (LayerWeights& layer : weights.layers) {
    own.KeepRows(layer.query);
    own.KeepColumns(layer.query_bias);
    kv.KeepRows(layer.key);
    kv.KeepColumns(layer.key_bias);
    kv.KeepRows(layer.value);
    kv.KeepColumns(layer.value_bias);
    own.KeepColumns(layer.output);
    own.KeepMlp(layer.gate, layer.up, layer.down);
  }
  for (MixtureWeights& mixture : weights.mixtures) {
    for (ExpertWeights& expert : mixture.experts) own.KeepMlp(expert.gate, expert.up, expert.down);
  }
  return weights;
}

}  // namespace sfi
