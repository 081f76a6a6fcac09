#include "worker/model/sharding.h"

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/model/tensor_table.h"

namespace sfi {
namespace {

// Empty if there is none.
std::string ObstacleTo(const ModelConfig& config, int32_t ranks) {
  if (ranks == 1) return "";
  if (config.num_heads % ranks != 0) return absl::StrCat("it does not divide ", config.num_heads, " attention heads");
  for (const int32_t kv_heads : {config.num_kv_heads, config.window_kv_heads}) {
    if (kv_heads % ranks != 0 && ranks % kv_heads != 0) {
      return absl::StrCat("it is neither a divisor nor a multiple of ", kv_heads, " KV heads");
    }
  }
  if (config.delta.key_heads % ranks != 0) {
    return absl::StrCat("it does not divide linear_num_key_heads (", config.delta.key_heads, ")");
  }
  for (const LayerSpec& layer : config.layers) {
    const int32_t width = config.MlpWidth(layer);
    if (width % (ranks * kWidthMultiple) != 0) {
      return absl::StrCat("it does not divide ", layer.has_experts ? "moe_" : "", "intermediate_size (", width,
                          ") into multiples of ", kWidthMultiple);
    }
  }
  if (config.experts.shared_size % (ranks * kWidthMultiple) != 0) {
    return absl::StrCat("it does not divide the shared expert's width (", config.experts.shared_size,
                        ") into multiples of ", kWidthMultiple);
  }
  return ranks > config.vocab_size ? "it is more than vocab_size" : "";
}

// A rank has part `index` of `count` along an axis.
struct Part {
  int32_t index = 0;
  int32_t count = 1;

  int64_t First(int64_t length) const { return FirstToken(static_cast<int32_t>(length), index, count); }
  int64_t Length(int64_t length) const { return Part{index + 1, count}.First(length) - First(length); }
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
  config.window_kv_heads = CeilDiv(config.window_kv_heads, ranks);
  config.intermediate_size /= ranks;
  config.experts.intermediate_size /= ranks;
  config.experts.shared_size /= ranks;
  config.delta = {config.delta.key_heads / ranks, config.delta.value_heads / ranks};
  return config;
}

ModelWeights ShardWeights(const ModelConfig& config, ModelWeights weights, int32_t rank, int32_t ranks) {
  int32_t replicas = 1;  // of the current layer's KV heads
  const auto part_of = [&](Axis axis) -> Part {
    if (axis == Axis::kKvHeads) return {rank / replicas, ranks / replicas};
    return axis >= Axis::kVocabulary ? Part{rank, ranks} : Part{};
  };
  const auto cut = [&](WeightTensor& tensor, const TensorKind& kind) {
    const Part rows = part_of(kind.rows);
    const Part columns = part_of(kind.columns);
    if (kind.columns == Axis::kHiddenOnce && rank > 0) tensor = {};
    tensor = tensor.Rows(rows.First(tensor.rows), rows.Length(tensor.rows))
                 .Columns(columns.First(tensor.columns), columns.Length(tensor.columns));
  };
  for (const auto& [member, kind] : tensor_table::kOfModel) cut(weights.*member, kind);
  for (size_t index = 0; index < weights.layers.size(); ++index) {
    replicas = CeilDiv(ranks, config.HeadsOf(config.layers[index]).num_kv_heads);
    ForEachTensorOfLayer(weights.layers[index], cut);
  }
  return weights;
}

}  // namespace sfi
