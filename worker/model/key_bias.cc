#include "worker/model/key_bias.h"

#include <bit>
#include <cmath>
#include <cstdint>
#include <vector>

#include "absl/strings/str_format.h"

namespace sfi {
namespace {

constexpr double kRelativeRounding = 0.027;  // the root mean square of e4m3's relative error
// In attention logits. Keys without a bias get about a third of this.
constexpr double kMostError = 0.15;

// The rotary embedding mixes each channel that it turns with a partner, so both get their mean square.
std::vector<double> ChannelSquares(const ModelConfig& config, const WeightTensor& bias, int32_t head) {
  const int32_t head_dim = config.head_dim;
  std::vector<uint16_t> bits(head_dim);
  ReadAsBf16(bias, int64_t{head} * head_dim, bits);
  std::vector<double> squares(head_dim);
  for (int32_t channel = 0; channel < head_dim; ++channel) {
    const double value = std::bit_cast<float>(uint32_t{bits[channel]} << 16U);
    squares[channel] = value * value;
  }
  const int32_t pairs = config.rotary.dims() / 2;
  for (int32_t i = 0; i < pairs; ++i) squares[i] = squares[i + pairs] = (squares[i] + squares[i + pairs]) / 2;
  return squares;
}

// What rounding the key bias adds to a logit, for a query whose elements are of size 1 around its own bias.
double LogitError(const ModelConfig& config, const LayerWeights& layer, int32_t head) {
  const int32_t kv_head = head / (config.num_heads / config.num_kv_heads);
  const std::vector<double> queries = ChannelSquares(config, layer.query_bias, head);
  const std::vector<double> keys = ChannelSquares(config, layer.key_bias, kv_head);
  double sum = 0;
  for (size_t channel = 0; channel < keys.size(); ++channel) sum += (1 + queries[channel]) * keys[channel];
  return kRelativeRounding * std::sqrt(sum / config.head_dim);
}

}  // namespace

absl::Status CheckKeysSuitFp8(const ModelConfig& config, const ModelWeights& weights) {
  for (int32_t layer = 0; layer < config.num_layers(); ++layer) {
    for (int32_t head = 0; config.layers[layer].qkv_bias && config.layers[layer].has_pages() && head < config.num_heads;
         ++head) {
      const double error = LogitError(config, weights.layers[layer], head);
      if (error <= kMostError) continue;
      return absl::InvalidArgumentError(absl::StrFormat(
          "--kv-cache-dtype fp8 would ruin this model's keys: the key bias of layer %d is so large that rounding it "
          "moves attention logits by about %.1f; use --kv-cache-dtype auto",
          layer, error));
    }
  }
  return absl::OkStatus();
}

}  // namespace sfi
