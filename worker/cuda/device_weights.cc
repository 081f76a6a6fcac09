#include "worker/cuda/device_weights.h"

#include <vector>

#include "worker/cuda/weight_uploader.h"

namespace sfi::cuda {
namespace {

void PlaceMlp(const LayerWeights& layer, const MixtureWeights& mixture, WeightUploader& upload, DeviceLayer& device) {
  if (mixture.experts.empty()) {
    device.gate_up = upload.Matrix({layer.gate, layer.up});
    device.down = upload.Matrix({layer.down});
    return;
  }
  std::vector<WeightTensor> gate_ups;
  std::vector<WeightTensor> downs;
  for (const ExpertWeights& expert : mixture.experts) {
    gate_ups.insert(gate_ups.end(), {expert.gate, expert.up});
    downs.push_back(expert.down);
  }
  device.router = upload.Matrix({mixture.router});
  device.gate_up = upload.Matrix(gate_ups);
  device.down = upload.Matrix(downs);
  device.gate_up.outputs /= device.router.outputs;
  device.down.outputs /= device.router.outputs;
}

DeviceWeights Place(const ModelWeights& weights, WeightUploader& upload) {
  DeviceWeights device{.embedding = upload.Matrix({weights.embedding})};
  for (size_t index = 0; index < weights.layers.size(); ++index) {
    const LayerWeights& layer = weights.layers[index];
    device.layers.push_back({
        .attention_gain = upload.Vector({layer.attention_norm}),
        .qkv = upload.Matrix({layer.query, layer.key, layer.value}),
        .qkv_bias = upload.Vector({layer.query_bias, layer.key_bias, layer.value_bias}),
        .query_gain = upload.Vector({layer.query_norm}),
        .key_gain = upload.Vector({layer.key_norm}),
        .output = upload.Matrix({layer.output}),
        .mlp_gain = upload.Vector({layer.mlp_norm}),
    });
    PlaceMlp(layer, weights.mixtures[index], upload, device.layers.back());
  }
  device.final_gain = upload.Vector({weights.final_norm});
  device.lm_head = weights.lm_head.size() == 0 ? device.embedding : upload.Matrix({weights.lm_head});
  return device;
}

}  // namespace

DeviceWeights UploadWeights(const ModelConfig& config, const ModelWeights& weights, DeviceArena& memory,
                            const LoadProgressCallback& on_progress) {
  WeightUploader sizer;
  Place(weights, sizer);
  const float* inverse_frequencies = memory.Copy<float>(config.rotary.inverse_frequencies);
  auto* target = memory.Allocate<std::byte>(sizer.placed_bytes());
  if (target == nullptr) return {};

  WeightUploader upload(target, sizer.placed_bytes(), on_progress);
  DeviceWeights device = Place(weights, upload);
  device.inverse_frequencies = inverse_frequencies;
  return device;
}

}  // namespace sfi::cuda
