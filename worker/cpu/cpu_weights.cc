#include "worker/cpu/cpu_weights.h"

#include <algorithm>
#include <iterator>

#include "base/status_macros.h"
#include "kernels/cpu/bf16.h"

namespace sfi {
namespace {

// Joins tensors end to end as it copies them.
class Loader {
 public:
  Loader(int64_t total_bytes, std::pmr::monotonic_buffer_resource& arena, ThreadPool& threads,
         const LoadProgressCallback& on_progress)
      : total_bytes_(total_bytes), arena_(arena), threads_(threads), on_progress_(on_progress) {}

  std::vector<float> Vector(const TensorParts& parts) {
    std::vector<float> values;
    for (const WeightTensor& part : parts) {
      if (part.addend != 0 && part.type != StoredType::kRandom) {  // rounding would drop a zero-centred norm's low bits
        std::ranges::copy(ReadAsFloats(part), std::back_inserter(values));
        continue;
      }
      std::vector<uint16_t> bits(part.size());
      ReadAsBf16(part, 0, bits);
      std::ranges::transform(bits, std::back_inserter(values), Bf16ToFloat);
    }
    Finish(parts);
    return values;
  }

  std::vector<float> Floats(const WeightTensor& vector) {
    std::vector<float> values = ReadAsFloats(vector);
    Finish({vector});
    return values;
  }

  PackedMatrix Matrix(const TensorParts& parts, PackedMatrix::Kind kind = PackedMatrix::Kind::kPlain) {
    const int64_t inputs = parts.begin()->columns;
    int64_t rows = 0;
    for (const WeightTensor& part : parts) rows += part.rows;
    const auto read_row = [&](int64_t row, std::span<uint16_t> out) {
      const WeightTensor* part = parts.data();
      for (; row >= part->rows; ++part) row -= part->rows;
      ReadAsBf16(*part, row * inputs, out);
    };
    const auto outputs = static_cast<int32_t>(kind == PackedMatrix::Kind::kGated ? rows / 2 : rows);
    const PackedMatrix matrix(kind, outputs, static_cast<int32_t>(inputs), read_row, arena_, threads_);
    Finish(parts);
    return matrix;
  }

  PackedMatrix Bf16Matrix(const TensorParts& parts) { return Matrix(parts); }

  CpuMlpWeights Mlp(const MlpWeights& mlp, Activation activation) {
    using enum PackedMatrix::Kind;
    return {Matrix(GateAndUp(mlp), activation == Activation::kSilu ? kGated : kPlain), Matrix({mlp.down}), activation,
            Vector({mlp.gate_up_bias}), Vector({mlp.down_bias})};
  }

 private:
  void Finish(const TensorParts& parts) {
    int64_t elements = 0;
    for (const WeightTensor& part : parts) {
      ReleasePages(part);
      elements += part.size();
    }
    loaded_bytes_ += elements * int64_t{sizeof(uint16_t)};
    if (on_progress_ && elements > 0) on_progress_(loaded_bytes_, total_bytes_);
  }

  int64_t total_bytes_;
  int64_t loaded_bytes_ = 0;
  std::pmr::monotonic_buffer_resource& arena_;
  ThreadPool& threads_;
  const LoadProgressCallback& on_progress_;
};

}  // namespace

absl::StatusOr<CpuWeights> LoadCpuWeights(const ModelConfig& config, const ModelWeights& source, ThreadPool& threads,
                                          const LoadProgressCallback& on_progress) {
  const int64_t bytes = source.NumElements() * int64_t{sizeof(uint16_t)};
  const int64_t padded_bytes = bytes + bytes / 16;  // for part-filled panels; past it, the arena turns to the heap
  CpuWeights weights;
  SFI_ASSIGN_OR_RETURN(weights.memory, ReserveMemory(padded_bytes));
  weights.arena = std::make_unique<std::pmr::monotonic_buffer_resource>(weights.memory.get(), padded_bytes);

  Loader load(bytes, *weights.arena, threads, on_progress);
  // The largest go first, since a tensor is in memory twice while it is copied.
  weights.embedding = load.Matrix({source.embedding});
  weights.lm_head = source.lm_head.size() == 0 ? weights.embedding : load.Matrix({source.lm_head});
  for (const LayerWeights& layer : source.layers) {
    const Activation activation = config.layers[weights.layers.size()].activation;
    weights.layers.push_back({CpuLayerWeights::Load(config, layer, load)});
    CpuLayerWeights& own = weights.layers.back();
    for (const MlpWeights& mlp : layer.mlps) own.mlps.push_back(load.Mlp(mlp, activation));
    if (layer.shared_expert.gate.size() > 0) own.shared_expert = load.Mlp(layer.shared_expert, activation);
  }
  weights.final_norm = load.Vector({source.final_norm});
  return weights;
}

}  // namespace sfi
