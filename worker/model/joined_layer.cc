#include "worker/model/joined_layer.h"

#include <initializer_list>

namespace sfi {
namespace {

// The rows of `tensor` are `heads` equal runs, each cut into `lengths`. Returns all heads' first cuts, then their
// second.
TensorParts Deinterleave(const WeightTensor& tensor, int32_t heads, std::initializer_list<int64_t> lengths) {
  TensorParts parts;
  int64_t offset = 0;
  for (const int64_t length : lengths) {
    for (int32_t head = 0; head < heads; ++head)
      parts.push_back(tensor.Rows(head * (tensor.rows / heads) + offset, length));
    offset += length;
  }
  return parts;
}

MixerParts DeltaParts(const DeltaShape& shape, const DeltaWeights& delta) {
  if (delta.interleaved_qkvz.size() == 0) {
    return {{delta.query, delta.key, delta.value, delta.z}, {delta.b, delta.a}, {delta.output}};
  }
  const int64_t group = shape.value_heads / shape.key_heads;
  const int64_t values = group * kDeltaHeadDim;
  return {Deinterleave(delta.interleaved_qkvz, shape.key_heads, {kDeltaHeadDim, kDeltaHeadDim, values, values}),
          Deinterleave(delta.interleaved_ba, shape.key_heads, {group, group}),
          {delta.output}};
}

}  // namespace

MixerParts MixerParts::Of(const ModelConfig& config, const LayerWeights& layer) {
  if (layer.delta.output.size() > 0) return DeltaParts(config.delta, layer.delta);
  MixerParts parts{.input = {layer.query}, .output = {layer.output}};
  if (config.gated_attention) {
    const TensorParts both = Deinterleave(layer.query, config.num_heads, {config.head_dim, config.head_dim});
    parts.input.assign(both.begin(), both.begin() + config.num_heads);
    parts.gates.assign(both.begin() + config.num_heads, both.end());
  }
  parts.input.insert(parts.input.end(), {layer.key, layer.value.size() > 0 ? layer.value : layer.key});
  return parts;
}

}  // namespace sfi
