#include "worker/cpu/forward_pass.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kernels/common/soft_cap.h"
#include "kernels/cpu/vector_math.h"
#include "worker/model/sharding.h"

namespace sfi {
namespace {

constexpr int32_t kTokensPerTask = 8;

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
    if (!layer.scalar.empty()) Scale(residual_, layer.scalar.front());
  }
  Normalise(weights_.final_norm);
  ProjectToLogits();
  if (config_.logit_cap > 0) {
    for (float& logit : logits_) logit = SoftCap(logit, config_.logit_cap);
  }
  return logits_;
}

void ForwardPass::RunMlp(int32_t index, float* sums) {
  const CpuLayerWeights& layer = weights_.layers[index];
  if (!config_.layers[index].has_experts) return RunDenseMlp(layer.mlps.front(), {}, sums);
  if (config_.layers[index].norms_each_branch) return RunNormedBranches(layer, sums);
  mixture_.Route(layer, normed_.data(), num_tokens_);
  mixture_.Run(layer, normed_.data(), sums);
  if (layer.shared_expert) RunDenseMlp(*layer.shared_expert, layer.shared_gate, sums);
}

void ForwardPass::RunNormedBranches(const CpuLayerWeights& layer, float* sums) {
  // Every rank gets both branches whole, so all but the first drop them.
  std::vector<float> both(int64_t{num_tokens_} * config_.hidden_size);
  AddNormed(layer.shared_output_norm, both.data(),
            [&](float* own) { RunDenseMlp(layer.shared_expert.value(), {}, own); });
  Normalise(layer.router_norm);
  Scale(normed_, config_.router_input_scale());
  mixture_.Route(layer, normed_.data(), num_tokens_);
  Normalise(layer.routed_input_norm);
  AddNormed(layer.routed_output_norm, both.data(), [&](float* own) { mixture_.Run(layer, normed_.data(), own); });
  if (links_.all->rank() == 0) AddScaled(both, 1, sums);
}

void ForwardPass::RunDenseMlp(const CpuMlpWeights& mlp, std::span<const float> gate, float* sums) {
  const int64_t width = mlp.down.inputs();
  const std::span<float> activated = activator_.Run(mlp, normed_.data(), num_tokens_);
  if (!gate.empty()) {
    ForEachToken([&](int64_t token) {
      const float weight = Sigmoid(Dot(gate, &normed_[token * gate.size()]));
      Scale(activated.subspan(token * width, width), weight);
    });
  }
  matmul_.Run(mlp.down, activated.data(), num_tokens_, MatMul::Mode::kAdd, sums);
}

void ForwardPass::AddToResidual(const std::vector<float>& gain, absl::FunctionRef<void(float* sums)> add_share) {
  if (!gain.empty()) return AddNormed(gain, residual_.data(), add_share);
  // Only the first rank keeps the residual, so the sum over the ranks has it once.
  const std::span<float> residual = std::span(residual_).first(int64_t{num_tokens_} * config_.hidden_size);
  if (links_.all->rank() > 0) std::ranges::fill(residual, 0);
  add_share(residual.data());
  links_.all->AllReduce(residual);
}

void ForwardPass::AddNormed(const std::vector<float>& gain, float* target,
                            absl::FunctionRef<void(float* sums)> add_share) {
  const int64_t hidden = config_.hidden_size;
  std::vector<float> branch(num_tokens_ * hidden);
  add_share(branch.data());
  links_.all->AllReduce(branch);
  ForEachToken([&](int64_t token) {
    const std::span<float> own = std::span(branch).subspan(token * hidden, hidden);
    RmsNorm(own, gain.data(), config_.norm_epsilon, own.data());
    AddScaled(own, 1, target + token * hidden);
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
  Scale(residual_, config_.embedding_scale);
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
