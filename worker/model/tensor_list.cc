#include "worker/model/tensor_list.h"

#include <algorithm>
#include <span>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "base/check.h"

namespace sfi {
namespace {

class Lister {
 public:
  explicit Lister(const ModelConfig& config) : config_(config) {}

  std::vector<NamedTensor> List(ModelWeights& weights) && {
    for (const auto& [member, kind] : tensor_table::kOfModel) {
      if (member != &ModelWeights::lm_head || !config_.tied_embeddings) Add(weights.*member, kind, "");
    }
    weights.layers.resize(config_.layers.size());
    for (size_t index = 0; index < config_.layers.size(); ++index) {
      AddLayer(weights.layers[index], absl::StrCat("model.layers.", index, "."), config_.layers[index]);
    }
    return std::move(list_);
  }

 private:
  void AddLayer(LayerWeights& layer, const std::string& prefix, const LayerSpec& spec) {
    const size_t first = list_.size();
    heads_ = config_.HeadsOf(spec);
    for (const auto& [member, kind] : tensor_table::kOfLayer) {
      if (kind.IsIn(spec)) Add(layer.*member, kind, prefix);
    }
    if (spec.mixer == Mixer::kRecurrent) AddDelta(layer.delta, prefix + "linear_attn.", spec);
    const std::string experts = absl::StrCat(prefix, config_.experts.name, ".");
    layer.mlps.resize(spec.has_experts ? config_.experts.count : 1);
    for (int64_t index = 0; index < std::ssize(layer.mlps); ++index) {
      const std::string own = spec.has_experts ? absl::StrCat(experts, index, ".") : prefix + "mlp.";
      for (const auto& [member, kind] : tensor_table::kOfMlp) {
        if (!kind.IsIn(spec)) continue;
        NamedTensor& named = Add(layer.mlps[index].*member, kind, own, config_.MlpWidth(spec));
        if (spec.activation == Activation::kClamped) {
          PlaceClampedExpert(named, kind, experts, index);
        } else if (spec.has_experts) {
          named.stacked = StackedPlace(member, experts, index);
        }
      }
    }
    if (const int32_t width = config_.experts.shared_size; spec.has_experts && width > 0) {
      for (const auto& [member, kind] : tensor_table::kOfMlp) {
        if (kind.IsIn(spec))
          Add(layer.shared_expert.*member, kind, absl::StrCat(prefix, config_.experts.shared_name, "."), width);
      }
    }
    for (const FusedTensor& fused : config_.fused_tensors) Fuse(std::span(list_).subspan(first), prefix, fused);
  }

  void AddDelta(DeltaWeights& delta, const std::string& prefix, const LayerSpec& spec) {
    const auto first = std::ssize(list_);
    for (const auto& [member, kind] : tensor_table::kOfDelta) {
      if (kind.IsIn(spec)) Add(delta.*member, kind, prefix);
    }
    for (auto next = list_.begin() + first; next != list_.end();) {
      const std::string name = next->name;
      std::vector<NamedTensor*> parts;
      for (; next != list_.end() && next->name == name; ++next) parts.push_back(&*next);
      if (parts.size() > 1) Stack(parts);
    }
  }

  NamedTensor& Add(WeightTensor& tensor, const TensorKind& kind, const std::string& prefix, int32_t mlp_width = 0) {
    tensor.rows = Length(kind.rows, mlp_width);
    tensor.columns = Length(kind.columns, mlp_width);
    NamedTensor& named = list_.emplace_back();
    named.name = prefix + kind.name;
    named.shape = kind.rows == Axis::kOne ? std::vector{tensor.columns} : std::vector{tensor.rows, tensor.columns};
    named.tensor = &tensor;
    named.is_gain = kind.format == WeightFormat::kGain || kind.format == WeightFormat::kPlainGain;
    if (kind.format == WeightFormat::kGain && config_.zero_centred_norms) tensor.addend = 1;
    named.may_be_quantized = kind.format == WeightFormat::kProjection && config_.is_quantized() &&
                             config_.quantization.scheme.format != QuantFormat::kMxfp4;
    return named;
  }

  int64_t Length(Axis axis, int32_t mlp_width) const {
    switch (axis) {
      case Axis::kOne:
        return 1;
      case Axis::kHidden:
      case Axis::kHiddenOnce:
        return config_.hidden_size;
      case Axis::kHead:
        return heads_.head_dim;
      case Axis::kExperts:
        return config_.experts.count;
      case Axis::kVocabulary:
        return config_.vocab_size;
      case Axis::kQueryHeads:
        return heads_.query_width();
      case Axis::kKvHeads:
        return heads_.kv_width();
      case Axis::kMlp:
        return mlp_width;
      case Axis::kMlpPairs:
        return int64_t{2} * mlp_width;
      case Axis::kHeads:
        return heads_.num_heads;
      case Axis::kQueriesAndGates:
        return int64_t{heads_.query_width()} * (config_.gated_attention ? 2 : 1);
      case Axis::kDeltaHead:
        return kDeltaHeadDim;
      case Axis::kTaps:
        return kConvolutionTaps;
      case Axis::kDeltaKeys:
        return config_.delta.key_width();
      case Axis::kDeltaValues:
        return config_.delta.value_width();
      case Axis::kDeltaValueHeads:
        return config_.delta.value_heads;
      case Axis::kDeltaProjection:
        return config_.delta.projection_width();
      case Axis::kDeltaGates:
        return int64_t{2} * config_.delta.value_heads;
    }
    return 0;
  }

  // The layout that transformers 5 saves: each expert's gate rows and then its up rows, in one tensor.
  StoredPlace StackedPlace(WeightTensor MlpWeights::*member, const std::string& prefix, int64_t expert) const {
    const int64_t count = config_.experts.count;
    const int64_t width = config_.experts.intermediate_size;
    const int64_t hidden = config_.hidden_size;
    if (member == &MlpWeights::down) return {prefix + "down_proj", {count, hidden, width}, expert};
    const int64_t first_row = member == &MlpWeights::up ? width : 0;
    return {prefix + "gate_up_proj", {count, 2 * width, hidden}, expert, first_row};
  }

  // gpt-oss has one tensor of each kind for all of a layer's experts.
  void PlaceClampedExpert(NamedTensor& named, const TensorKind& kind, const std::string& prefix, int64_t expert) const {
    named.name = prefix + absl::StrReplaceAll(kind.name, {{".weight", ""}, {".bias", "_bias"}});
    named.shape = {config_.experts.count, named.tensor->rows, named.tensor->columns};
    named.expert = expert;
    named.transposed = kind.format == WeightFormat::kProjection;
    named.may_be_quantized = named.transposed && config_.is_quantized();
  }

  static void Fuse(std::span<NamedTensor> layer, const std::string& prefix, const FusedTensor& fused) {
    std::vector<NamedTensor*> parts;
    for (const std::string& name : fused.parts) {
      const auto part = std::ranges::find(layer, prefix + name, &NamedTensor::name);
      SFI_CHECK(part != layer.end());
      part->name = prefix + fused.name;
      parts.push_back(&*part);
    }
    Stack(parts);
  }

  static void Stack(const std::vector<NamedTensor*>& parts) {
    int64_t rows = 0;
    for (NamedTensor* part : parts) part->first_row = std::exchange(rows, rows + part->tensor->rows);
    for (NamedTensor* part : parts) part->shape.front() = rows;
  }

  const ModelConfig& config_;
  AttentionHeads heads_;  // of the layer that is being listed
  std::vector<NamedTensor> list_;
};

}  // namespace

std::vector<NamedTensor> ListTensors(const ModelConfig& config, ModelWeights& weights) {
  return Lister(config).List(weights);
}

}  // namespace sfi
