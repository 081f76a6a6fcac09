#include "worker/cpu/forward_pass.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/vector_math.h"
#include "kernels/cpu/window_attention.h"
#include "worker/cpu/rank_selection.h"
#include "worker/model/sharding.h"

namespace sfi {
namespace {

constexpr int32_t kTokensPerTask = 8;

void Rotate(const float* rotation, int64_t dims, float* head) {
  const int64_t half = dims / 2;
  for (int64_t i = 0; i < half; ++i) {
    const float first = head[i];
    const float second = head[i + half];
    head[i] = first * rotation[i] - second * rotation[i + half];
    head[i + half] = second * rotation[i] + first * rotation[i + half];
  }
}

void WriteRotation(const RotaryEmbedding& rotary, int32_t position, float* rotation) {
  const int32_t half = rotary.dims() / 2;
  for (int32_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * rotary.inverse_frequencies[i];
    rotation[i] = std::cos(angle) * rotary.amplitude;
    rotation[i + half] = std::sin(angle) * rotary.amplitude;
  }
}

}  // namespace

ForwardPass::ForwardPass(ModelConfig config, CpuWeights weights, KvPool pool, RankLinks links, ThreadPool& threads)
    : config_(std::move(config)),
      weights_(std::move(weights)),
      pool_(std::move(pool)),
      links_(std::move(links)),
      threads_(threads),
      matmul_(threads),
      activator_(matmul_),
      mixture_(config_.experts, matmul_),
      attention_(pool_, config_.group_size(), threads) {}

std::span<const float> ForwardPass::Run(const Batch& batch) {
  using enum MatMul::Mode;
  Embed(batch);
  attention_.Plan(batch.rows);
  coverage_sums_.assign(batch.selections.size(), 0);
  for (int32_t index = 0; index < config_.num_layers(); ++index) {
    const CpuLayerWeights& layer = weights_.layers[index];
    Normalise(layer.attention_norm);
    matmul_.Run(layer.qkv, normed_.data(), num_tokens_, kAssign, qkv_.data());
    gates_.resize(int64_t{num_tokens_} * layer.gates.outputs());
    if (!gates_.empty()) matmul_.Run(layer.gates, normed_.data(), num_tokens_, kAssign, gates_.data());
    config_.layers[index].mixer == Mixer::kAttention ? Attend(index, batch) : Recur(index, batch);
    if (index == config_.num_layers() - 1) KeepSampledTokens(batch, layer.output.inputs());
    AddToResidual(layer.mixer_output_norm, [&](float* sums) {
      matmul_.Run(layer.output, attended_.data(), num_tokens_, kAdd, sums);
      for (int64_t token = 0; token < num_tokens_; ++token)
        AddScaled(layer.output_bias, 1, sums + token * config_.hidden_size);
    });
    Normalise(layer.mlp_norm);
    AddToResidual(layer.mlp_output_norm, [&](float* sums) { RunMlp(index, sums); });
  }
  Normalise(weights_.final_norm);
  ProjectToLogits();
  return logits_;
}

void ForwardPass::RunMlp(int32_t index, float* sums) {
  const CpuLayerWeights& layer = weights_.layers[index];
  if (!config_.layers[index].has_experts) return RunDenseMlp(layer.mlps.front(), {}, sums);
  mixture_.Run(layer, normed_.data(), num_tokens_, sums);
  if (layer.shared_expert) RunDenseMlp(*layer.shared_expert, layer.shared_gate, sums);
}

void ForwardPass::RunDenseMlp(const CpuMlpWeights& mlp, std::span<const float> gate, float* sums) {
  const int64_t width = mlp.down.inputs();
  const std::span<float> activated = activator_.Run(mlp, normed_.data(), num_tokens_);
  if (!gate.empty()) {
    ForEachToken([&](int64_t token) {
      const float weight = Sigmoid(Dot(gate, &normed_[token * gate.size()]));
      for (float& value : activated.subspan(token * width, width)) value *= weight;
    });
  }
  matmul_.Run(mlp.down, activated.data(), num_tokens_, MatMul::Mode::kAdd, sums);
}

void ForwardPass::AddToResidual(const std::vector<float>& gain, absl::FunctionRef<void(float* sums)> add_share) {
  const int64_t hidden = config_.hidden_size;
  if (gain.empty()) {
    // Only the first rank keeps the residual, so the sum over the ranks has it once.
    const std::span<float> residual = std::span(residual_).first(num_tokens_ * hidden);
    if (links_.all->rank() > 0) std::ranges::fill(residual, 0);
    add_share(residual.data());
    return links_.all->AllReduce(residual);
  }
  branch_.assign(num_tokens_ * hidden, 0);
  add_share(branch_.data());
  links_.all->AllReduce(branch_);
  ForEachToken([&](int64_t token) {
    const std::span<float> own = std::span(branch_).subspan(token * hidden, hidden);
    RmsNorm(own, gain.data(), config_.norm_epsilon, own.data());
    AddScaled(own, 1, &residual_[token * hidden]);
  });
}

void ForwardPass::ProjectToLogits() {
  const int32_t ranks = links_.all->size();
  const int32_t vocab_size = config_.vocab_size;
  logits_.resize(int64_t{num_tokens_} * vocab_size);
  if (ranks == 1)
    return matmul_.Run(weights_.lm_head, normed_.data(), num_tokens_, MatMul::Mode::kAssign, logits_.data());

  own_logits_.resize(int64_t{num_tokens_} * CeilDiv(vocab_size, ranks));  // a shorter run leaves the end unused
  gathered_logits_.resize(own_logits_.size() * ranks);
  matmul_.Run(weights_.lm_head, normed_.data(), num_tokens_, MatMul::Mode::kAssign, own_logits_.data());
  links_.all->AllGather(own_logits_, gathered_logits_);
  ForEachToken([&](int64_t token) {
    for (int32_t rank = 0; rank < ranks; ++rank) {
      const int32_t first = FirstToken(vocab_size, rank, ranks);
      const int32_t count = FirstToken(vocab_size, rank + 1, ranks) - first;
      std::copy_n(&gathered_logits_[rank * own_logits_.size() + token * count], count,
                  &logits_[token * vocab_size + first]);
    }
  });
}

void ForwardPass::Embed(const Batch& batch) {
  const size_t count = batch.tokens.size();
  num_tokens_ = static_cast<int32_t>(count);
  rotations_.resize(count * config_.rotary.dims());
  local_rotations_.resize(count * config_.local_rotary.dims());
  residual_.assign(count * config_.hidden_size, 0);
  normed_.resize(count * config_.hidden_size);
  qkv_.resize(count * config_.WidestMixerInput());
  attended_.resize(count * config_.WidestMixerOutput());
  log_sums_.resize(count * config_.num_heads);
  places_.clear();
  for (const AttentionRow& row : batch.rows) {
    for (int32_t position = row.length - row.num_tokens; position < row.length; ++position) {
      places_.push_back({position, row.context_pages[position / kPageTokens]});
    }
  }
  const int32_t first_own = FirstToken(config_.vocab_size, links_.all->rank(), links_.all->size());
  ForEachToken([&](int64_t token) {
    const int32_t row = batch.tokens[token] - first_own;
    if (row >= 0 && row < weights_.embedding.outputs()) {
      weights_.embedding.ReadRow(row, &residual_[token * config_.hidden_size]);
    }
    const int32_t position = places_[token].position;
    WriteRotation(config_.rotary, position, rotations_.data() + token * config_.rotary.dims());
    WriteRotation(config_.local_rotary, position, local_rotations_.data() + token * config_.local_rotary.dims());
  });
  links_.all->AllReduce(residual_);
  for (float& value : residual_) value *= config_.embedding_scale;
}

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

// Once the last layer has mixed, nothing reads what the other tokens would go on to compute.
void ForwardPass::KeepSampledTokens(const Batch& batch, int64_t width) {
  num_tokens_ = 0;
  for (const int64_t from : batch.sampled_tokens) {
    const int64_t to = num_tokens_++;
    if (from == to) continue;
    std::copy_n(&residual_[from * config_.hidden_size], config_.hidden_size, &residual_[to * config_.hidden_size]);
    std::copy_n(&attended_[from * width], width, &attended_[to * width]);
  }
}

void ForwardPass::Normalise(const std::vector<float>& weights) {
  ForEachToken([&](int64_t token) {
    const int64_t first = token * config_.hidden_size;
    RmsNorm({&residual_[first], weights.size()}, weights.data(), config_.norm_epsilon, &normed_[first]);
  });
}

void ForwardPass::ForEachToken(absl::FunctionRef<void(int64_t token)> task) {
  threads_.ForEach(CeilDiv(num_tokens_, kTokensPerTask), [&](int32_t run) {
    for (int32_t token = run * kTokensPerTask; token < Min((run + 1) * kTokensPerTask, num_tokens_); ++token)
      task(token);
  });
}

}  // namespace sfi
