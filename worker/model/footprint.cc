#include "worker/model/footprint.h"

#include "kernels/common/int4.h"
#include "worker/model/sharding.h"
#include "worker/model/tensor_table.h"

namespace sfi {

Footprint FootprintOf(const ModelConfig& config, const ModelWeights& weights, Device device) {
  const auto bytes = [device](const WeightTensor& tensor) {
    if (device == Device::kCpu || !tensor.suits_gpu_kernels()) return tensor.size() * int64_t{sizeof(uint16_t)};
    if (tensor.is_int4()) {
      const int64_t words = Int4RowWords(tensor.columns) + Int4RowGroups(tensor.columns, tensor.scale_block_columns());
      return tensor.rows * words * int64_t{sizeof(uint32_t)};
    }
    const int64_t scales =
        CeilDiv(tensor.rows, tensor.scale_block_rows()) * CeilDiv(tensor.columns, tensor.scale_block_columns());
    return tensor.size() + scales * int64_t{sizeof(float)};
  };
  int64_t held = weights.Sum(bytes);
  for (const LayerWeights& layer : weights.layers) {
    if (layer.value.size() == 0) held += bytes(layer.key);  // which is held twice: see MixerParts
  }
  int64_t unread = weights.lm_head.size() == 0 ? 0 : bytes(weights.embedding);
  for (const LayerWeights& layer : weights.layers) {
    for (size_t index = Max(config.experts.per_token, 1); index < layer.mlps.size(); ++index) {
      for (const auto& entry : tensor_table::kOfMlp) unread += bytes(layer.mlps[index].*entry.member);
    }
  }
  return {.held_bytes = held, .step_bytes = held - unread};
}

Footprint FootprintOfRanks(const ModelConfig& config, const ModelWeights& weights, Device device, int32_t ranks) {
  Footprint total;
  for (int32_t rank = 0; rank < ranks; ++rank) {
    const Footprint own = FootprintOf(config, ShardWeights(config, weights, rank, ranks), device);
    total.held_bytes += own.held_bytes;
    total.step_bytes += own.step_bytes;
  }
  return total;
}

}  // namespace sfi
