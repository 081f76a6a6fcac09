#include "worker/cuda/forward_pass.h"

#include <algorithm>

#include "kernels/cuda/expert_matmul.h"
#include "kernels/cuda/token_ops.h"

namespace sfi::cuda {
namespace {

int32_t MostFusedTokens(const DeviceLayer& layer) {
  const auto all_have = [&layer](bool (*has)(const WeightMatrix&)) {
    return has(layer.qkv) && has(layer.output) && (layer.gates.outputs == 0 || has(layer.gates)) &&
           (!layer.dense.exists() || (has(layer.dense.gate_up) && has(layer.dense.down)));
  };
  if (!all_have(HasSmallBatchProduct)) return 0;
  const bool takes_more =
      !layer.experts.exists() && layer.output.outputs <= kMediumBatchHidden && all_have(HasMediumBatchProduct);
  return takes_more ? kMediumBatchTokens : kSmallBatchTokens;
}

int32_t MostFusedTokens(const DeviceWeights& weights) {
  int32_t most = kMediumBatchTokens;
  for (const DeviceLayer& layer : weights.layers) most = std::min(most, MostFusedTokens(layer));
  return most;
}

}  // namespace

ForwardPass::ForwardPass(const ModelConfig& config, const DeviceWeights& weights, const DeviceState& state,
                         const Blas& blas, const RankExchanges* ranks, cudaStream_t stream, bool overlap_selection)
    : config_(config),
      weights_(weights),
      state_(state),
      projector_(blas, state.activations, stream),
      ranks_(ranks),
      stream_(stream),
      most_fused_tokens_(MostFusedTokens(weights)),
      overlaps_selection_(overlap_selection) {}

void ForwardPass::FindEchoes(int32_t decode_rows) const {
  FindEchoPages(state_.slots, state_.step, state_.echo, decode_rows, stream_);
  MaskEchoPages(state_.slots, state_.step, state_.pool, decode_rows, stream_);
}

// Each layer reads the residual through a norm, and adds its result to it. In a fused step the product that adds also
// leaves the next norm's input and sums of squares, so it needs that norm's weights. That makes five kernels a layer.
void ForwardPass::Run(const BatchShape& batch) const {
  const Activations& x = state_.activations;
  const int32_t layers = config_.num_layers();
  EmbedTokens(batch, IsFused(batch) ? weights_.layers[0].attention_norm : nullptr);
  for (int32_t index = 0; index < layers; ++index) {
    const DeviceLayer& layer = weights_.layers[index];
    const LayerSpec& spec = config_.layers[index];
    SumOverRanks(batch);
    if (spec.has_pages()) AwaitSelection(batch, config_.KvIndex(index) - kSelectorLanes);
    NormaliseResidual(batch, index > 0 ? weights_.layers[index - 1].mlp_output_norm : nullptr, layer.attention_norm,
                      batch.num_tokens());
    spec.mixer == Mixer::kAttention ? RunAttention(batch, index) : Recur(batch, index);
    if (layer.output_bias != nullptr)
      AddBias(x.residual, layer.output_bias, config_.hidden_size, batch.num_tokens(), stream_);
    AddToResidual(batch, layer.output, x.attended, layer.mlp_norm);
    SumOverRanks(batch);
    NormaliseResidual(batch, layer.mixer_output_norm, layer.mlp_norm, batch.num_tokens());
    RunMlp(batch, index, index + 1 < layers ? weights_.layers[index + 1].attention_norm : weights_.final_norm);
  }
  if (batch.sampling_rows > 0) ComputeLogits(batch);
  AwaitPacking(batch);
}

bool ForwardPass::IsFused(const BatchShape& batch) const {
  return batch.prefill == nullptr && batch.num_tokens() <= most_fused_tokens_;
}

Bf16* ForwardPass::InputOf(const BatchShape& batch, const WeightMatrix& weights, Bf16* input) const {
  if (weights.input_order == nullptr) return input;
  ReorderInput(weights, input, state_.activations.reordered, batch.num_tokens(), stream_);
  return state_.activations.reordered;
}

DeferredNorm ForwardPass::NormedInputOf(const BatchShape& batch, const WeightMatrix& weights) const {
  DeferredNorm norm = state_.activations.norm;
  norm.scaled = InputOf(batch, weights, norm.scaled);
  return norm;
}

void ForwardPass::Project(const BatchShape& batch, const WeightMatrix& weights, const Bf16* bias, Bf16* output) const {
  const DeferredNorm norm = NormedInputOf(batch, weights);
  if (IsFused(batch)) return ProjectNormed(weights, bias, norm, batch.num_tokens(), output, stream_);
  projector_.Project(weights, norm.scaled, batch.num_tokens(), output);
  if (bias != nullptr) AddBias(output, bias, weights.outputs, batch.num_tokens(), stream_);
}

void ForwardPass::AddToResidual(const BatchShape& batch, const WeightMatrix& weights, Bf16* input,
                                const Bf16* next_gain) const {
  const Activations& x = state_.activations;
  input = InputOf(batch, weights, input);
  if (!IsFused(batch)) return projector_.ProjectAndAdd(weights, input, batch.num_tokens(), x.residual);
  ProjectIntoResidual(weights, input, batch.num_tokens(), x.residual, next_gain, x.norm, stream_);
}

void ForwardPass::ProjectToLogits(const BatchShape& batch, const WeightMatrix& weights, int32_t tokens,
                                  float* logits) const {
  const DeferredNorm& norm = state_.activations.norm;
  if (IsFused(batch)) return ProjectNormedToLogits(weights, norm, tokens, logits, stream_);
  projector_.ProjectToLogits(weights, norm.scaled, tokens, logits);
}

// A fused product that adds to the residual overwrites the norm. So routed experts run between a shared expert's two.
void ForwardPass::RunMlp(const BatchShape& batch, int32_t index, const Bf16* next_gain) const {
  const DeviceLayer& layer = weights_.layers[index];
  if (layer.dense.exists()) ProjectAndGate(batch, layer.dense.gate_up, config_.layers[index].activation);
  if (layer.shared_gate != nullptr) {
    DeferredNorm input = state_.activations.norm;
    if (!IsFused(batch)) input.square_sums = nullptr;
    GateSharedExpert(
        {layer.shared_gate, input, config_.hidden_size, state_.activations.gated, config_.experts.shared_size},
        batch.num_tokens(), stream_);
  }
  if (layer.experts.exists()) RunExperts(batch, layer, config_.layers[index].activation, next_gain);
  if (layer.dense.exists()) AddToResidual(batch, layer.dense.down, state_.activations.gated, next_gain);
}

void ForwardPass::ProjectAndGate(const BatchShape& batch, const WeightMatrix& gate_up, Activation activation) const {
  Bf16* gated = state_.activations.gated;
  if (activation != Activation::kSilu) {
    Project(batch, gate_up, nullptr, state_.activations.gate_up);
    return Gate(activation, state_.activations.gate_up, gated, gate_up.outputs / 2, batch.num_tokens(), stream_);
  }
  const DeferredNorm norm = NormedInputOf(batch, gate_up);
  if (IsFused(batch)) return ProjectNormedAndGate(gate_up, norm, batch.num_tokens(), gated, stream_);
  projector_.ProjectAndGate(gate_up, norm.scaled, batch.num_tokens(), gated);
}

void ForwardPass::ComputeLogits(const BatchShape& batch) const {
  const int32_t rows = IsFused(batch) ? batch.num_tokens() : batch.sampling_rows;
  SumOverRanks(batch);
  NormaliseResidual(batch, weights_.layers.back().mlp_output_norm, weights_.final_norm, rows,
                    batch.prefill != nullptr ? state_.step.rows : nullptr);
  ProjectToLogits(batch, weights_.lm_head, rows, state_.activations.logits);
  if (ranks_ != nullptr) ranks_->GatherLogits(batch.sampling_rows);
}

void ForwardPass::RunExperts(const BatchShape& batch, const DeviceLayer& layer, Activation activation,
                             const Bf16* next_gain) const {
  const Activations& x = state_.activations;
  const DeferredNorm* norm = IsFused(batch) ? &x.norm : nullptr;
  const MixtureScratch& scratch = state_.mixture;
  ProjectToLogits(batch, layer.router, batch.num_tokens(), scratch.routing.logits);
  const Routing routing{.scratch = scratch.routing,
                        .experts = config_.experts.count,
                        .per_token = config_.experts.per_token,
                        .rule = config_.experts.router,
                        .bias = layer.router_bias,
                        .hidden = config_.hidden_size,
                        .tokens = batch.num_tokens(),
                        .padded = batch.may_be_padded() ? state_.step.header : nullptr};
  const auto& [gate_up, down, gate_up_bias, down_bias] = layer.experts;
  const bool clamps = activation == Activation::kClamped;
  if (norm != nullptr && !clamps && HasUngroupedProducts(routing, gate_up, down)) {
    return AddUngroupedExperts(routing, gate_up, down, scratch.gated, x.residual, next_gain, *norm, stream_);
  }
  const TileList tiles = RouteTokens(routing, norm, stream_);
  MultiplyGroups({gate_up, x.norm.scaled, scratch.gated, clamps ? GroupedEnding::kClampedGate : GroupedEnding::kGate,
                  scratch.routing.row_tokens, norm != nullptr ? scratch.routing.norm_scales : nullptr, gate_up_bias},
                 tiles, stream_);
  MultiplyGroups({down, scratch.gated, scratch.outputs, GroupedEnding::kStore, nullptr, nullptr, down_bias}, tiles,
                 stream_);
  AddExpertOutputs(routing, scratch.outputs, x.residual, norm != nullptr ? next_gain : nullptr, x.norm, stream_);
}

void ForwardPass::SumOverRanks(const BatchShape& batch) const {
  if (ranks_ != nullptr) ranks_->SumResidual(batch.num_tokens());
}

void ForwardPass::NormaliseResidual(const BatchShape& batch, const Bf16* branch_gain, const Bf16* gain, int32_t tokens,
                                    const StepRow* gather) const {
  const Activations& x = state_.activations;
  // The last fused product has done this already, unless other ranks have added to the residual since.
  if (IsFused(batch) && ranks_ == nullptr && x.trunk == nullptr) return;
  float* square_sums = IsFused(batch) ? x.norm.square_sums : nullptr;
  const bool clears = ranks_ != nullptr && !ranks_->carries_residual();
  const RmsNorm norm{x.residual,           gain,        gather, x.norm.scaled, config_.hidden_size,
                     config_.norm_epsilon, square_sums, clears};
  // An exchange need not be a kernel, and only a kernel can be overtaken.
  const Start start = ranks_ != nullptr ? Start::kAfterPrevious : Start::kEarly;
  if (x.trunk == nullptr) return Normalise(norm, tokens, start, stream_);
  JoinAndNormalise({x.trunk, branch_gain, config_.embedding_scale}, norm, tokens, start, stream_);
}

void ForwardPass::EmbedTokens(const BatchShape& batch, const Bf16* deferred_gain) const {
  const Activations& x = state_.activations;
  const Embedding embedding{
      .table = weights_.embedding,
      .first_token = ranks_ != nullptr ? ranks_->first_token() : 0,
      .inverse_frequencies = weights_.inverse_frequencies,
      .rotary_pairs = config_.rotary.dims() / 2,
      .rotary_amplitude = config_.rotary.amplitude,
      .query_scaling = config_.query_scaling,
      .head_dim = config_.head_dim,
      .live_tokens = batch.may_be_padded() ? 0 : batch.num_tokens(),
      .residual = x.residual,
      .rotations = x.rotations,
      .query_scales = x.query_scales,
      .first_gain = deferred_gain,
      .norm = x.norm,
      .local_frequencies = weights_.local_frequencies,
      .local_rotations = x.local_rotations,
  };
  Embed(embedding, state_.slots, state_.step, batch.num_tokens(), stream_);
}

}  // namespace sfi::cuda
