#include <algorithm>
#include <functional>

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/cpu/window_attention.h"
#include "worker/cpu/forward_pass.h"
#include "worker/cpu/rank_selection.h"

// The parts of ForwardPass that mix tokens: attention with its selection, and recurrent layers.
namespace sfi {
namespace {

void Rotate(const float* rotation, int64_t dims, float* head) {
  const int64_t half = dims / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[i + half];
    head[i] = first * rotation[i] - second * rotation[i + half];
    head[i + half] = second * rotation[i] + first * rotation[i + half];
  }
}

}  // namespace

void ForwardPass::Attend(int32_t layer, const Batch& batch) {
  config_.layers[layer].has_pages() ? AttendToPages(layer, batch) : AttendToWindow(layer, batch);
  for (size_t i = 0; i < gates_.size(); ++i) attended_[i] *= Sigmoid(gates_[i]);
  const std::vector<float>& sinks = weights_.layers[layer].sinks;
  for (size_t i = 0; !sinks.empty() && i < log_sums_.size(); ++i) {
    const float share = Sigmoid(log_sums_[i] - sinks[i % sinks.size()]);
    for (float& value : std::span(attended_).subspan(i * config_.head_dim, config_.head_dim)) value *= share;
  }
}

void ForwardPass::AttendToWindow(int32_t layer, const Batch& batch) {
  ForEachToken([&](int64_t token) {
    TransformHeads(layer, token);
    const std::span<float> own = std::span(qkv_).subspan(token * config_.qkv_width(), config_.qkv_width());
    for (float& value : own.subspan(config_.query_width())) value = Bf16ToFloat(FloatToBf16(value));
  });
  const WindowShape shape = config_.window_shape();
  for (const auto& [tokens, state] : batch.state_rows) {
    const WindowRow row{tokens.first_token, tokens.num_tokens, places_[tokens.first_token].position,
                        &state->rings[config_.FirstRingElement(layer)]};
    threads_.ForEach(row.num_tokens * shape.num_heads, [&](int32_t task) {
      const int32_t token = task % row.num_tokens;
      const int32_t head = task / row.num_tokens;
      log_sums_[(row.first_token + token) * shape.num_heads + head] =
          AttendInWindow(shape, row, token, head, qkv_.data(), attended_.data());
    });
    FillRings(shape, row, qkv_.data());
  }
}

void ForwardPass::AttendToPages(int32_t layer, const Batch& batch) {
  const int32_t kv_index = config_.KvIndex(layer);
  ForEachToken([&](int64_t token) {
    TransformHeads(layer, token);
    const Place place = places_[token];
    for (int32_t head = 0; head < config_.num_kv_heads; ++head) {
      const float* key = &qkv_[token * config_.qkv_width() + config_.query_width() + int64_t{head} * config_.head_dim];
      pool_.Write(pool_.layout().Cell(kv_index, place.page, head), place.position % kPageTokens, key,
                  key + config_.kv_width());
    }
  });
  const QueryBatch queries{qkv_.data(), config_.qkv_width(), config_.group_size()};
  attention_.Run(kv_index, queries, attended_.data(), log_sums_.data());
  for (size_t i = 0; i < batch.selections.size(); ++i) {
    const RowSelection& selection = batch.selections[i];
    Selector selector(pool_, threads_, selection.policy, kv_index, selection.queries);
    selector.AddEvidenceFromQueries(queries, selection.queries.num_tokens, selection.outgoing);
    coverage_sums_[i] += static_cast<float>(selector.coverage());
    SelectWithRanks(selector, links_);
  }
}

void ForwardPass::Recur(int32_t layer, const Batch& batch) {
  const CpuLayerWeights& weights = weights_.layers[layer];
  const DeltaLayer delta{.shape = config_.delta,
                         .convolution = weights.convolution,
                         .log_rates = weights.log_rates,
                         .decay_biases = weights.decay_biases,
                         .norm = weights.delta_norm,
                         .epsilon = config_.norm_epsilon,
                         .projections = qkv_.data(),
                         .gates = gates_.data(),
                         .output = attended_.data()};
  const int32_t heads = config_.delta.value_heads;
  const int32_t first_head = config_.FirstStateHead(layer);
  threads_.ForEach(static_cast<int32_t>(batch.state_rows.size()) * heads, [&](int32_t task) {
    const StateRow& row = batch.state_rows[task / heads];
    RunDeltaHead(delta, row.tokens, task % heads, row.state->heads[first_head + task % heads]);
  });
}

void ForwardPass::TransformHeads(int32_t layer, int64_t token) {
  const LayerSpec& spec = config_.layers[layer];
  const CpuLayerWeights& weights = weights_.layers[layer];
  const int64_t head_dim = config_.head_dim;
  const int64_t rotary_dims = config_.rotary.dims();
  float* qkv = &qkv_[token * config_.qkv_width()];
  std::transform(weights.qkv_bias.begin(), weights.qkv_bias.end(), qkv, qkv, std::plus());
  // The key heads follow the query heads.
  for (int32_t head = 0; head < config_.num_heads + config_.num_kv_heads; ++head) {
    float* values = qkv + head * head_dim;
    const std::vector<float>& norm = head < config_.num_heads ? weights.query_norm : weights.key_norm;
    if (!norm.empty()) RmsNorm({values, norm.size()}, norm.data(), config_.norm_epsilon, values);
    if (spec.rotates)
      Rotate(&(spec.local_rotary ? local_rotations_ : rotations_)[token * rotary_dims], rotary_dims, values);
  }
  if (!config_.query_scaling.has_effect()) return;
  const float scale = config_.query_scaling.At(places_[token].position);
  for (float& value : std::span(qkv, config_.query_width())) value *= scale;
}

}  // namespace sfi
