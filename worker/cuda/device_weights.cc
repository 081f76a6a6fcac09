#include "worker/cuda/device_weights.h"

#include <span>
#include <utility>
#include <vector>

#include "worker/cuda/weight_uploader.h"

namespace sfi::cuda {
namespace {

DeviceMlp PlaceMlps(std::span<const MlpWeights> mlps, WeightUploader& upload) {
  TensorParts gate_ups;
  TensorParts downs;
  TensorParts gate_up_biases;
  TensorParts down_biases;
  for (const MlpWeights& mlp : mlps) {
    for (const WeightTensor& part : GateAndUp(mlp)) gate_ups.push_back(part);
    downs.push_back(mlp.down);
    gate_up_biases.push_back(mlp.gate_up_bias);
    down_biases.push_back(mlp.down_bias);
  }
  DeviceMlp first{upload.Matrix(gate_ups), upload.Matrix(downs), upload.Vector(gate_up_biases),
                  upload.Vector(down_biases)};
  first.gate_up.outputs /= static_cast<int32_t>(mlps.size());
  first.down.outputs /= static_cast<int32_t>(mlps.size());
  return first;
}

// Whether the shared expert can be one more of the routed ones, which saves a small step three kernels.
bool JoinsExperts(const LayerSpec& spec, const LayerWeights& layer) {
  const auto is_like = [](const WeightTensor& a, const WeightTensor& b) {
    return a.rows == b.rows && a.columns == b.columns && a.is_fp8() == b.is_fp8() && a.is_int4() == b.is_int4() &&
           a.scheme == b.scheme && !a.scheme.act_order;
  };
  const MlpWeights& shared = layer.shared_expert;
  const MlpWeights& routed = layer.mlps.front();
  return shared.gate.size() > 0 && !spec.norms_each_branch && is_like(shared.gate, routed.gate) &&
         is_like(shared.up, routed.up) && is_like(shared.down, routed.down);
}

DeviceLayer PlaceWithSharedChoice(const ModelConfig& config, LayerWeights layer, WeightUploader& upload) {
  const bool is_gated = layer.shared_gate.size() > 0;
  TensorParts router{std::exchange(layer.router, {})};
  if (is_gated) router.insert(router.end(), kGateLogits, std::exchange(layer.shared_gate, {}));
  layer.mlps.push_back(layer.shared_expert);
  DeviceLayer device{DeviceLayer::Load(config, layer, upload)};
  device.router = upload.Bf16Matrix(router);
  device.experts = PlaceMlps(layer.mlps, upload);
  device.shared_choice = is_gated ? SharedChoice::kGated : SharedChoice::kPlain;
  return device;
}

DeviceLayer PlaceLayer(const ModelConfig& config, const LayerSpec& spec, const LayerWeights& layer,
                       WeightUploader& upload) {
  if (JoinsExperts(spec, layer)) return PlaceWithSharedChoice(config, layer, upload);
  DeviceLayer device{DeviceLayer::Load(config, layer, upload)};
  (device.router.outputs > 0 ? device.experts : device.dense) = PlaceMlps(layer.mlps, upload);
  if (layer.shared_expert.gate.size() > 0) device.dense = PlaceMlps({&layer.shared_expert, 1}, upload);
  return device;
}

DeviceWeights Place(const ModelConfig& config, const ModelWeights& weights, WeightUploader& upload) {
  DeviceWeights device{.embedding = upload.Matrix({weights.embedding})};
  for (size_t i = 0; i < weights.layers.size(); ++i) {
    device.layers.push_back(PlaceLayer(config, config.layers[i], weights.layers[i], upload));
  }
  device.final_norm = upload.Vector({weights.final_norm});
  device.lm_head = weights.lm_head.size() == 0 ? device.embedding : upload.Matrix({weights.lm_head});
  return device;
}

}  // namespace

DeviceWeights UploadWeights(const ModelConfig& config, const ModelWeights& weights, DeviceArena& memory,
                            const LoadProgressCallback& on_progress) {
  WeightUploader sizer;
  Place(config, weights, sizer);
  const float* inverse_frequencies = memory.Copy<float>(config.rotary.inverse_frequencies);
  const std::vector<float>& local = config.local_rotary.inverse_frequencies;
  const float* local_frequencies = local.empty() ? nullptr : memory.Copy<float>(local);
  auto* target = memory.Allocate<std::byte>(sizer.placed_bytes());
  if (target == nullptr) return {};

  WeightUploader upload(target, sizer.placed_bytes(), on_progress);
  DeviceWeights device = Place(config, weights, upload);
  device.inverse_frequencies = inverse_frequencies;
  device.local_frequencies = local_frequencies;
  return device;
}

}  // namespace sfi::cuda
