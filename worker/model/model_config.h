#pragma once

#include <cmath>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/common/activation.h"
#include "kernels/common/delta_net.h"
#include "kernels/common/kv_layout.h"
#include "kernels/common/query_scaling.h"
#include "kernels/common/router.h"
#include "kernels/common/window.h"
#include "worker/model/quantization.h"

// The description of a model. Sizing, loading, sharding, random weights and both executors follow from it, and none of
// them knows which family it came from.
namespace sfi {

// The first dims() dimensions of a head rotate. Dimension i is paired with i + dims() / 2, and turned by position *
// inverse_frequencies[i], a product taken in float as transformers does.
struct RotaryEmbedding {
  std::vector<float> inverse_frequencies;  // with any scaling applied
  float amplitude = 1.0F;                  // multiplies cosine and sine; YaRN raises it

  int32_t dims() const { return 2 * static_cast<int32_t>(inverse_frequencies.size()); }
};

inline constexpr int32_t kWidthMultiple = 8;

// A token goes to the `per_token` experts that the router ranks highest, and to the shared expert if there is one.
struct ExpertConfig {
  int32_t count = 0;  // zero in a dense model
  int32_t per_token = 0;
  int32_t intermediate_size = 0;  // a multiple of kWidthMultiple
  int32_t shared_size = 0;        // likewise; several shared experts are one MLP of their widths together
  RouterRule router{};
  // In a checkpoint, after the layer's prefix.
  const char* name = "mlp.experts";
  const char* shared_name = "mlp.shared_experts";
};

// How a layer mixes information between tokens.  The recurrent one is a gated DeltaNet.
enum class Mixer : uint8_t { kAttention, kRecurrent };

// One pre-norm decoder layer: a mixer, and then a gated MLP or a mixture of them. CheckComputable refuses the
// values that the executors lack.
struct LayerSpec {
  Mixer mixer = Mixer::kAttention;
  int32_t window = 0;   // the tokens of sliding-window attention, alike where it is set, or 0
  bool rotates = true;  // false in a layer without rotary embedding (NoPE)
  bool qkv_bias = false;
  bool output_bias = false;
  bool attention_sinks = false;   // each head has a learned logit, which takes a share of the softmax and has no value
  bool qk_norm = false;           // RMSNorm on each query and key head
  bool norms_values = false;      // and on each value head, without weights
  bool values_from_keys = false;  // the key projection serves as the value projection too
  bool has_experts = false;       // in place of one MLP
  bool router_bias = false;       // which RouterScoring::kSigmoid needs
  bool shared_gate = false;       // the shared expert's output is weighted by a sigmoid of the token
  bool interleaved = false;       // a recurrent layer's projections are stored together, key head by key head
  bool local_rotary = false;      // it uses ModelConfig::local_rotary
  bool sandwich_norms = false;    // what the mixer and the MLP add is normed too; alike in all layers
  bool has_scalar = false;        // a learned factor on the residual ends the layer; only with sandwich norms
  // With sandwich norms. The router, the routed experts and the shared expert each have a norm of the residual as
  // input. The last two have a norm of their output as well, and each routed expert has a learned factor.
  bool norms_each_branch = false;
  Activation activation = Activation::kSilu;
  float query_scale = 1;  // beside 1 / sqrt(head_dim)

  // Only such layers have a selection. The others keep a state of a fixed size for each request.
  bool has_pages() const { return mixer == Mixer::kAttention && window == 0; }
};

// A checkpoint's tensor that holds the rows of several of ours, one below the other. Names are within a layer.
struct FusedTensor {
  std::string name;
  std::vector<std::string> parts;
};

// What a checkpoint has in place of "model." and "lm_head." at the start of its tensors' names.
struct TensorPrefixes {
  std::string body = "model.";
  std::string head = "lm_head.";

  std::string Apply(std::string_view name) const;
};

struct ModelConfig {
  std::string architecture;
  std::vector<LayerSpec> layers;
  int32_t hidden_size = 0;        // a multiple of kWidthMultiple
  int32_t intermediate_size = 0;  // likewise
  int32_t num_heads = 0;
  int32_t num_kv_heads = 0;
  int32_t head_dim = 0;  // one of kHeadDims
  // Those two for the window layers, if they have their own.
  int32_t window_kv_heads = 0;
  int32_t window_head_dim = 0;
  int32_t vocab_size = 0;
  int32_t max_context = 0;  // with rotary scaling counted in
  float norm_epsilon = 0;
  bool tied_embeddings = false;
  bool head_is_optional = false;    // a checkpoint without an output projection has tied embeddings
  bool zero_centred_norms = false;  // a norm's weights are stored less one
  bool gated_attention = false;     // each head's query comes with a gate, whose sigmoid multiplies the head's output
  float embedding_scale = 1;        // only with sandwich norms
  float logit_cap = 0;              // if not zero, see SoftCap
  RotaryEmbedding rotary;
  RotaryEmbedding local_rotary;  // a plain one for the whole head of a window layer, or empty
  QueryScaling query_scaling{};
  ExpertConfig experts;
  DeltaShape delta{};
  std::vector<FusedTensor> fused_tensors;
  std::vector<TensorPrefixes> tensor_prefixes{{}};  // a checkpoint uses one of these
  std::vector<std::string> unused_prefixes;         // of tensors that are not read, such as a vision encoder's
  Quantization quantization{};

  bool is_quantized() const { return quantization.scheme.format != QuantFormat::kNone; }
  int32_t num_layers() const { return static_cast<int32_t>(layers.size()); }
  // A layer's index in the KV pool, which is the number of layers with pages before it. Kernels get only this index.
  int32_t KvIndex(int32_t layer) const;
  int32_t num_kv_layers() const { return KvIndex(num_layers()); }
  // By KV index: see FirstDrift.
  std::vector<float> FirstDrifts() const;
  // The value heads of all recurrent layers. A request has a state for each.
  int32_t num_state_heads() const { return FirstStateHead(num_layers()); }
  int32_t FirstStateHead(int32_t layer) const;
  WindowShape window_shape() const;
  AttentionHeads HeadsOf(const LayerSpec& layer) const;
  // Of all window layers. A request has this many too.
  int64_t num_ring_elements() const { return FirstRingElement(num_layers()); }
  int64_t FirstRingElement(int32_t layer) const;
  bool has_slot_state() const { return num_kv_layers() < num_layers(); }
  bool has_sandwich_norms() const { return layers.front().sandwich_norms; }
  // On the router's own norm: see LayerSpec::norms_each_branch.
  float router_input_scale() const { return 1 / std::sqrt(static_cast<float>(hidden_size)); }
  int32_t MlpWidth(const LayerSpec& layer) const {
    return layer.has_experts ? experts.intermediate_size : intermediate_size;
  }
  // The widest MLP that all tokens go through: a layer's only one, or a shared expert.
  int32_t WidestDenseMlp() const;
  // These are of the layers with pages.
  AttentionHeads heads() const { return {num_heads, num_kv_heads, head_dim}; }
  int32_t group_size() const { return heads().group_size(); }
  int32_t query_width() const { return heads().query_width(); }
  int32_t kv_width() const { return heads().kv_width(); }
  int32_t qkv_width() const { return heads().qkv_width(); }
  // Over all kinds of mixer.
  int32_t WidestMixerInput() const;
  int32_t WidestMixerOutput() const;
};

inline KvLayout LayoutOf(const ModelConfig& config, int32_t num_pages) {
  return {config.num_kv_layers(), num_pages, config.num_kv_heads, config.head_dim};
}

// Reads the text of a config.json, whether or not the executors can compute the result.
absl::StatusOr<ModelConfig> DescribeModel(std::string_view json);

// Refuses by name what the executors cannot compute.
absl::Status CheckComputable(const ModelConfig& config);

// Does both.
absl::StatusOr<ModelConfig> ParseModelConfig(std::string_view json);

}  // namespace sfi
