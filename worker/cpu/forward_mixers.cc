#include <cmath>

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
    Scale(std::span(attended_).subspan(i * config_.head_dim, config_.head_dim), share);
  }
}

void ForwardPass::AttendToWindow(int32_t layer, const Batch& batch) {
  const WindowShape shape = config_.window_shape();
  ForEachToken([&](int64_t token) {
    TransformHeads(layer, token);
    const std::span<float> own = std::span(qkv_).subspan(token * shape.qkv_width(), shape.qkv_width());
    for (float& value : own.subspan(shape.query_width())) value = Bf16ToFloat(FloatToBf16(value));
  });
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
  if (!batch.uneven_rows.empty()) PlanUnevenRows(kv_index, batch);
  attention_.Run(kv_index, queries, attended_.data(), log_sums_.data());
  Select(kv_index, batch, queries);
}

void ForwardPass::PlanUnevenRows(int32_t kv_index, const Batch& batch) {
  layer_rows_ = batch.rows;
  for (const auto& [index, budgets] : batch.uneven_rows) {
    std::optional<FastView>& view = layer_rows_[index].fast;
    if (view) view = (*budgets)[kv_index].packed.View(view->window_start);
  }
  attention_.Plan(layer_rows_);
}

void ForwardPass::Select(int32_t kv_index, const Batch& batch, const QueryBatch& queries) {
  for (size_t i = 0; i < batch.selections.size(); ++i) {
    const RowSelection& selection = batch.selections[i];
    LayerBudgets::Layer& budget = (*selection.budgets)[kv_index];
    std::optional<FastView> outgoing;
    if (selection.outgoing_window) outgoing = budget.outgoing.View(*selection.outgoing_window);
    Selector selector(pool_, threads_, budget.policy, kv_index, selection.queries);
    selector.AddEvidenceFromQueries(queries, selection.queries.num_tokens, outgoing);
    coverage_sums_[i] += static_cast<float>(selector.coverage());
    SelectWithRanks(selector, links_);
    if (selection.adapts && outgoing) selector.UpdateDrifts(budget.drifts);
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
  const AttentionHeads heads = config_.HeadsOf(spec);
  const int64_t rotary_dims = (spec.local_rotary ? config_.local_rotary : config_.rotary).dims();
  const std::span<float> qkv = std::span(qkv_).subspan(token * heads.qkv_width(), heads.qkv_width());
  const auto vector_at = [&](int64_t head) { return qkv.subspan(head * heads.head_dim, heads.head_dim); };
  AddScaled(weights.qkv_bias, 1, qkv.data());
  const int32_t first_value = heads.num_heads + heads.num_kv_heads;
  for (int32_t head = 0; head < first_value; ++head) {
    const std::span<float> values = vector_at(head);
    const std::vector<float>& norm = head < heads.num_heads ? weights.query_norm : weights.key_norm;
    if (!norm.empty()) RmsNorm(values, norm.data(), config_.norm_epsilon, values.data());
    if (spec.rotates)
      Rotate(&(spec.local_rotary ? local_rotations_ : rotations_)[token * rotary_dims], rotary_dims, values.data());
  }
  for (int32_t head = 0; spec.norms_values && head < heads.num_kv_heads; ++head) {
    const std::span<float> values = vector_at(first_value + head);
    Scale(values, 1 / std::sqrt(SumOfSquares(values) / static_cast<float>(values.size()) + config_.norm_epsilon));
  }
  const float scale = spec.query_scale * config_.query_scaling.At(places_[token].position);
  if (scale != 1) Scale(qkv.first(heads.query_width()), scale);
}

}  // namespace sfi
