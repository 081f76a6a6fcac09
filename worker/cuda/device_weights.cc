#include "worker/cuda/device_weights.h"

#include <algorithm>
#include <array>
#include <initializer_list>

#include "kernels/common/host_device.h"
#include "kernels/cuda/memory_ops.h"

namespace sfi::cuda {
namespace {

constexpr int64_t kAlignment = 128;  // elements
constexpr int64_t kPieceElements = int64_t{2} << 20U;

using Parts = std::initializer_list<WeightTensor>;

// Places tensors one after another in a single allocation. Converting a piece overlaps the copy of the one before.
class Uploader {
 public:
  Uploader(Bf16* target, int64_t total_elements, const LoadProgressCallback& on_progress)
      : next_(target), total_elements_(total_elements), on_progress_(on_progress) {}
  ~Uploader() { SFI_CUDA_CHECK(cudaStreamSynchronize(stream_.get())); }
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;

  const Bf16* Vector(Parts parts) {
    Bf16* const start = next_;
    for (const WeightTensor& part : parts) Append(part);
    const int64_t size = next_ - start;
    next_ = start + RoundUp(size, kAlignment);
    return size > 0 ? start : nullptr;
  }

  WeightMatrix Matrix(Parts parts) {
    int64_t rows = 0;
    for (const WeightTensor& part : parts) rows += part.rows;
    return {Vector(parts), static_cast<int32_t>(rows), static_cast<int32_t>(parts.begin()->columns)};
  }

 private:
  struct Buffer {
    PinnedArena memory;
    Event copied = CreateEvent();
  };

  void Append(const WeightTensor& tensor) {
    if (tensor.size() == 0) return;
    if (tensor.type == StoredType::kRandom) {
      FillRandom(next_, tensor.size(), tensor.random_key, tensor.random_center, stream_.get());
    } else {
      for (int64_t first = 0; first < tensor.size(); first += kPieceElements) CopyPiece(tensor, first);
      ReleasePages(tensor);
    }
    next_ += tensor.size();
    loaded_elements_ += tensor.size();
    if (on_progress_) on_progress_(loaded_elements_ * int64_t{sizeof(Bf16)}, total_elements_ * int64_t{sizeof(Bf16)});
  }

  void CopyPiece(const WeightTensor& tensor, int64_t first) {
    std::swap(buffers_[0], buffers_[1]);
    Buffer& buffer = buffers_[0];
    SFI_CUDA_CHECK(cudaEventSynchronize(buffer.copied.get()));
    buffer.memory.Reset();
    const std::span<Bf16> piece = buffer.memory.Allocate<Bf16>(std::min(tensor.size() - first, kPieceElements));
    ReadAsBf16(tensor, first, piece);
    SFI_CUDA_CHECK(
        cudaMemcpyAsync(next_ + first, piece.data(), piece.size_bytes(), cudaMemcpyHostToDevice, stream_.get()));
    SFI_CUDA_CHECK(cudaEventRecord(buffer.copied.get(), stream_.get()));
  }

  Stream stream_ = CreateStream();
  std::array<Buffer, 2> buffers_;
  Bf16* next_;
  int64_t loaded_elements_ = 0;
  int64_t total_elements_;
  const LoadProgressCallback& on_progress_;
};

}  // namespace

DeviceWeights UploadWeights(const ModelConfig& config, const ModelWeights& weights, DeviceArena& memory,
                            const LoadProgressCallback& on_progress) {
  constexpr int64_t kArraysPerLayer = sizeof(LayerWeights) / sizeof(WeightTensor);
  DeviceWeights device{};
  device.inverse_frequencies = memory.Copy<float>(config.rotary.inverse_frequencies);
  Bf16* target = memory.Allocate<Bf16>(weights.NumElements() + (config.num_layers + 1) * kArraysPerLayer * kAlignment);
  if (target == nullptr) return device;

  Uploader upload(target, weights.NumElements(), on_progress);
  const WeightMatrix embedding = upload.Matrix({weights.embedding});
  device.embedding = embedding.data;
  for (const LayerWeights& layer : weights.layers) {
    device.layers.push_back({
        .attention_gain = upload.Vector({layer.attention_norm}),
        .qkv = upload.Matrix({layer.query, layer.key, layer.value}),
        .qkv_bias = upload.Vector({layer.query_bias, layer.key_bias, layer.value_bias}),
        .query_gain = upload.Vector({layer.query_norm}),
        .key_gain = upload.Vector({layer.key_norm}),
        .output = upload.Matrix({layer.output}),
        .mlp_gain = upload.Vector({layer.mlp_norm}),
        .gate_up = upload.Matrix({layer.gate, layer.up}),
        .down = upload.Matrix({layer.down}),
    });
  }
  device.final_gain = upload.Vector({weights.final_norm});
  device.lm_head = weights.lm_head.size() == 0 ? embedding : upload.Matrix({weights.lm_head});
  return device;
}

}  // namespace sfi::cuda
