#include "worker/model/model_config.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>
#include <span>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "kernels/common/head_size.h"
#include "kernels/common/layer_budget.h"
#include "worker/model/families/family.h"
#include "worker/model/missing_features.h"
#include "worker/model/quantization_config.h"
#include "worker/model/rotary_config.h"

namespace sfi {
namespace {

using Json = nlohmann::json;

absl::Status CheckHeads(const AttentionHeads& heads) {
  if (!IsSupportedHeadDim(heads.head_dim)) {
    return RefuseConfig("a head_dim of ", heads.head_dim,
                        " is not supported; these are: ", absl::StrJoin(kHeadDims, ", "));
  }
  if (heads.num_heads % heads.num_kv_heads != 0) {
    return RefuseConfig("num_attention_heads (", heads.num_heads, ") is not a multiple of num_key_value_heads (",
                        heads.num_kv_heads, ")");
  }
  return absl::OkStatus();
}

absl::Status ReadSizes(const ConfigFields& top, const Family& family, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const int32_t num_layers, top.Size("num_hidden_layers", kMaxCount));
  config.layers.assign(num_layers, family.layer);
  SFI_ASSIGN_OR_RETURN(config.hidden_size, top.Size("hidden_size", kMaxWidth));
  SFI_ASSIGN_OR_RETURN(config.intermediate_size, top.Size("intermediate_size", kMaxWidth));
  SFI_ASSIGN_OR_RETURN(config.num_heads, top.Size("num_attention_heads", kMaxCount));
  SFI_ASSIGN_OR_RETURN(config.num_kv_heads, top.Size("num_key_value_heads", kMaxCount, config.num_heads));
  SFI_ASSIGN_OR_RETURN(config.head_dim, top.Size("head_dim", kMaxWidth, config.hidden_size / config.num_heads));
  SFI_ASSIGN_OR_RETURN(config.vocab_size, top.Size("vocab_size", kMaxWidth));
  SFI_ASSIGN_OR_RETURN(config.max_context, top.Size("max_position_embeddings", kMaxContext));

  SFI_RETURN_IF_ERROR(CheckHeads(config.heads()));
  if (config.hidden_size % kWidthMultiple != 0 || config.intermediate_size % kWidthMultiple != 0) {
    return RefuseConfig("hidden_size (", config.hidden_size, ") and intermediate_size (", config.intermediate_size,
                        ") must be multiples of ", kWidthMultiple);
  }
  return absl::OkStatus();
}

// These keys change a layer in ways that a LayerSpec cannot say.
absl::Status RefuseUndescribedKeys(const ConfigFields& top, const Family& family) {
  const bool is_gelu = family.layer.activation == Activation::kGelu;
  const char* activation_key = is_gelu ? "hidden_activation" : "hidden_act";
  const char* own = is_gelu ? "gelu_pytorch_tanh" : "silu";
  SFI_ASSIGN_OR_RETURN(const std::string activation, top.Text(activation_key, own));
  if (activation != own && (is_gelu || activation != "swish")) {
    return RefuseConfig("the activation ", activation, " (", activation_key, ") is not supported; ", own, " is");
  }
  for (const char* key : {"attention_bias", "mlp_bias", "rope_interleaved"}) {
    SFI_ASSIGN_OR_RETURN(const bool set, top.Flag(key));
    // In a family with query, key and value biases, this flag gives no others.
    const bool ignored = family.layer.qkv_bias && std::string_view(key) == "attention_bias";
    if (set && !ignored) return RefuseConfig(key, " is not supported");
  }
  SFI_ASSIGN_OR_RETURN(const ConfigFields dual_chunk, top.Object("dual_chunk_attention_config"));
  if (!dual_chunk.empty()) {
    return RefuseConfig(
        "dual chunk attention is not supported; set dual_chunk_attention_config to null with --hf-overrides");
  }
  return absl::OkStatus();
}

// A window applies to the layers that layer_types marks, or without that list to all. It needs the final max_context.
absl::Status ReadMixers(const ConfigFields& top, ModelConfig& config) {
  SFI_ASSIGN_OR_RETURN(const std::vector<std::string> types, top.Strings("layer_types"));
  SFI_ASSIGN_OR_RETURN(const bool slides, top.Flag("use_sliding_window", top.Has("sliding_window")));
  for (size_t index = 0; index < config.layers.size(); ++index) {
    LayerSpec& layer = config.layers[index];
    const std::string type = index < types.size() ? types[index] : slides ? "sliding_attention" : "full_attention";
    layer.mixer = type == "linear_attention" ? Mixer::kRecurrent : Mixer::kAttention;
    if (type == "sliding_attention") {
      SFI_ASSIGN_OR_RETURN(const int32_t window, top.Size("sliding_window", INT32_MAX));
      layer.window = window < config.max_context ? window : 0;
    } else if (type != "full_attention" && layer.mixer != Mixer::kRecurrent) {
      return RefuseConfig("layer_types has ", type, " layers, which are not supported");
    }
  }
  return absl::OkStatus();
}

// The outer tie_word_embeddings is often left at its default. So transformers, too, keeps a head that is stored.
absl::Status DescribeMultimodal(const ConfigFields& outer, const Multimodal& multimodal, ModelConfig& config) {
  config.architecture = multimodal.architecture;
  config.tensor_prefixes = multimodal.tensor_prefixes;
  std::ranges::copy(multimodal.unused_prefixes, std::back_inserter(config.unused_prefixes));
  SFI_ASSIGN_OR_RETURN(config.head_is_optional, outer.Flag("tie_word_embeddings", multimodal.ties_embeddings));
  return absl::OkStatus();
}

// Reading stops at the first cause. This adds the others, so that nobody mends one only to meet the next.
absl::Status ExplainRefusal(std::string_view json, const absl::Status& refusal) {
  const Json document = Json::parse(json, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) return refusal;
  const ConfigFields top(&document, "");
  const absl::StatusOr<Architecture> found = FindArchitecture(top);
  const std::vector<std::string> missing = MissingFeatures(top, found.ok() ? found->family->layer : LayerSpec{});
  if (missing.size() < (found.ok() ? 2U : 1U)) return refusal;
  return absl::InvalidArgumentError(absl::StrCat(
      refusal.message(), ". The model needs these features, which are missing: ", absl::StrJoin(missing, "; ")));
}

}  // namespace

std::string TensorPrefixes::Apply(std::string_view name) const {
  const size_t dot = name.find('.');
  return (name.starts_with("model.") ? body : head) + std::string(name.substr(dot + 1));
}

int32_t ModelConfig::WidestDenseMlp() const {
  return std::max(std::ranges::all_of(layers, &LayerSpec::has_experts) ? 0 : intermediate_size, experts.shared_size);
}

int32_t ModelConfig::KvIndex(int32_t layer) const {
  return static_cast<int32_t>(std::ranges::count_if(std::span(layers).first(layer), &LayerSpec::has_pages));
}

std::vector<float> ModelConfig::FirstDrifts() const {
  std::vector<float> drifts;
  for (const LayerSpec& layer : layers) {
    if (layer.has_pages()) drifts.push_back(FirstDrift(layer.rotates));
  }
  return drifts;
}

int32_t ModelConfig::FirstStateHead(int32_t layer) const {
  const auto before = std::ranges::count(std::span(layers).first(layer), Mixer::kRecurrent, &LayerSpec::mixer);
  return static_cast<int32_t>(before) * delta.value_heads;
}

WindowShape ModelConfig::window_shape() const {
  const LayerSpec widest = std::ranges::max(layers, {}, &LayerSpec::window);
  return {HeadsOf(widest), widest.window};
}

AttentionHeads ModelConfig::HeadsOf(const LayerSpec& layer) const {
  return layer.window > 0 && window_head_dim > 0 ? AttentionHeads{num_heads, window_kv_heads, window_head_dim}
                                                 : heads();
}

int32_t ModelConfig::WidestMixerInput() const {
  return std::max({qkv_width(), window_shape().qkv_width(), delta.projection_width()});
}

int32_t ModelConfig::WidestMixerOutput() const {
  return std::max({query_width(), window_shape().query_width(), delta.value_width()});
}

int64_t ModelConfig::FirstRingElement(int32_t layer) const {
  const auto slides = [](const LayerSpec& spec) { return spec.window > 0; };
  return std::ranges::count_if(std::span(layers).first(layer), slides) * window_shape().layer_elements();
}

absl::StatusOr<ModelConfig> DescribeModel(std::string_view json) {
  Json document = Json::parse(json, /*cb=*/nullptr, /*allow_exceptions=*/false);
  if (!document.is_object()) return RefuseConfig("not a JSON object");
  const ConfigFields outer(&document, "");
  SFI_ASSIGN_OR_RETURN(const Architecture found, FindArchitecture(outer));
  const auto [family, multimodal] = found;
  Json& text_model = multimodal != nullptr ? document[kTextConfig] : document;
  const Json defaults = Json::parse(family->defaults);
  text_model.insert(defaults.begin(), defaults.end());  // keeps the keys that are there
  const ConfigFields top(&text_model, multimodal != nullptr ? absl::StrCat(kTextConfig, ".") : "");

  ModelConfig config{.architecture = family->architecture};
  SFI_RETURN_IF_ERROR(ReadSizes(top, *family, config));
  SFI_ASSIGN_OR_RETURN(config.quantization, ReadQuantization(top.Has("quantization_config") ? top : outer));
  SFI_RETURN_IF_ERROR(RefuseUndescribedKeys(top, *family));
  // A family with a rotary embedding for each kind of layer reads them itself.
  if (!family->layer.local_rotary) SFI_RETURN_IF_ERROR(ReadRotary(top, family->partial_rotary, config));
  SFI_RETURN_IF_ERROR(ReadMixers(top, config));
  SFI_ASSIGN_OR_RETURN(const double epsilon, top.Positive("rms_norm_eps", 1e-6));
  config.norm_epsilon = static_cast<float>(epsilon);
  SFI_ASSIGN_OR_RETURN(config.tied_embeddings, top.Flag("tie_word_embeddings"));
  if (family->describe != nullptr) SFI_RETURN_IF_ERROR(family->describe(top, config));
  if (multimodal != nullptr) SFI_RETURN_IF_ERROR(DescribeMultimodal(outer, *multimodal, config));
  return config;
}

absl::Status CheckComputable(const ModelConfig& config) {
  const bool is_mxfp4 = config.quantization.scheme.format == QuantFormat::kMxfp4;
  if (config.is_quantized() && is_mxfp4 != (config.layers.front().activation == Activation::kClamped)) {
    return RefuseConfig("weights quantised with ", config.quantization.method,
                        " (quantization_config) are not supported for ", config.architecture);
  }
  if (config.quantization.scheme.act_order && config.experts.count > 0) {
    return RefuseConfig(
        "groups in activation order (desc_act, actorder) are not supported in a mixture of experts; "
        "use a release without them");
  }
  for (const LayerSpec& layer : config.layers) {
    if (layer.mixer == Mixer::kRecurrent && config.delta.value_heads == 0) {
      return RefuseConfig("layer_types has linear_attention layers, which are not supported for ", config.architecture);
    }
  }
  SFI_RETURN_IF_ERROR(CheckHeads(config.heads()));
  if (const WindowShape shape = config.window_shape(); shape.window > 0 && shape.head_dim > kMaxWindowHeadDim) {
    return RefuseConfig("a head_dim of ", shape.head_dim, " is not supported in sliding_attention layers");
  }
  if (config.num_kv_layers() == 0) {
    return RefuseConfig("a model needs a layer of full attention, and this one has only ",
                        config.window_shape().window > 0 ? "sliding windows (sliding_window)" : "recurrent layers");
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json) {
  absl::StatusOr<ModelConfig> config = DescribeModel(json);
  const absl::Status status = config.ok() ? CheckComputable(*config) : config.status();
  if (!status.ok()) return ExplainRefusal(json, status);
  return config;
}

}  // namespace sfi
