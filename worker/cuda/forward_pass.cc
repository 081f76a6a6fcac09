#include "worker/cuda/forward_pass.h"

#include <algorithm>

#include "kernels/cuda/expert_matmul.h"

namespace sfi::cuda {
namespace {

int32_t MostFusedTokens(const DeviceLayer& layer) {
  const auto all_have = [&layer](bool (*has)(const WeightMatrix&)) {
    return has(layer.qkv) && has(layer.output) && (layer.gates.outputs == 0 || has(layer.gates)) &&
           (!layer.dense.exists() || (has(layer.dense.gate_up) && has(layer.dense.down)));
  };
  if (!all_have(HasSmallBatchProduct)) return 0;
  const bool takes_more = layer.output.outputs <= kMediumBatchHidden && all_have(HasMediumBatchProduct);
  return takes_more ? kMediumBatchTokens : kSmallBatchTokens;
}

int32_t MostFusedTokens(const DeviceWeights& weights) {
  int32_t most = kMediumBatchTokens;
  for (const DeviceLayer& layer : weights.layers) most = std::min(most, MostFusedTokens(layer));
  return most;
}

GroupedEnding EndingOf(Activation activation) {
  if (activation == Activation::kSilu) return GroupedEnding::kGate;
  return activation == Activation::kGelu ? GroupedEnding::kGeluGate : GroupedEnding::kClampedGate;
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
    NormaliseResidual(batch, BranchBefore(index), layer.attention_norm, batch.num_tokens());
    spec.mixer == Mixer::kAttention ? RunAttention(batch, index) : Recur(batch, index);
    if (layer.output_bias != nullptr)
      AddBias(x.residual, layer.output_bias, config_.hidden_size, batch.num_tokens(), stream_);
    AddToResidual(batch, layer.output, x.attended, layer.mlp_norm);
    SumOverRanks(batch);
    NormaliseResidual(batch, {x.trunk, layer.mixer_output_norm}, layer.mlp_norm, batch.num_tokens());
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
  if (config_.layers[index].norms_each_branch) return RunNormedBranches(batch, index, next_gain);
  if (layer.dense.exists()) ProjectAndGate(batch, layer.dense.gate_up, config_.layers[index].activation);
  if (layer.shared_gate != nullptr) {
    DeferredNorm input = state_.activations.norm;
    if (!IsFused(batch)) input.square_sums = nullptr;
    GateSharedExpert(
        {layer.shared_gate, input, config_.hidden_size, state_.activations.gated, config_.experts.shared_size},
        batch.num_tokens(), stream_);
  }
  if (layer.experts.exists()) {
    ProjectToLogits(batch, layer.router, batch.num_tokens(), state_.mixture.routing.logits);
    RunExperts(batch, layer, config_.layers[index].activation, next_gain);
  }
  if (layer.dense.exists()) AddToResidual(batch, layer.dense.down, state_.activations.gated, next_gain);
}

// The shared expert's output waits in `aside` while the routed experts add theirs. BranchBefore joins the two.
void ForwardPass::RunNormedBranches(const BatchShape& batch, int32_t index, const Bf16* next_gain) const {
  const Activations& x = state_.activations;
  const DeviceLayer& layer = weights_.layers[index];
  const Activation activation = config_.layers[index].activation;
  const int32_t tokens = batch.num_tokens();
  ProjectAndGate(batch, layer.dense.gate_up, activation);
  AddToResidual(batch, layer.dense.down, x.gated, next_gain);
  SumOverRanks(batch);
  SetBranchAside(NormOf(batch, x.residual, layer.shared_output_norm), x.aside, tokens, StartAfterSum(), stream_);

  RmsNorm for_router = NormOf(batch, x.trunk, layer.router_norm);
  for_router.factor = config_.router_input_scale();
  Normalise(for_router, tokens, Start::kEarly, stream_);
  ProjectToLogits(batch, layer.router, tokens, state_.mixture.routing.logits);
  Normalise(NormOf(batch, x.trunk, layer.routed_input_norm), tokens, Start::kEarly, stream_);
  RunExperts(batch, layer, activation, next_gain);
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
  NormaliseResidual(batch, BranchBefore(config_.num_layers()), weights_.final_norm, rows,
                    batch.prefill != nullptr ? state_.step.rows : nullptr);
  ProjectToLogits(batch, weights_.lm_head, rows, state_.activations.logits);
  if (ranks_ != nullptr) ranks_->GatherLogits(batch.sampling_rows);
  if (config_.logit_cap > 0) {
    CapLogits(state_.activations.logits, int64_t{batch.sampling_rows} * config_.vocab_size, config_.logit_cap, stream_);
  }
}

void ForwardPass::RunExperts(const BatchShape& batch, const DeviceLayer& layer, Activation activation,
                             const Bf16* next_gain) const {
  const Activations& x = state_.activations;
  const DeferredNorm* norm = IsFused(batch) ? &x.norm : nullptr;
  const MixtureScratch& scratch = state_.mixture;
  const Routing routing{.scratch = scratch.routing,
                        .experts = config_.experts.count,
                        .per_token = config_.experts.per_token,
                        .rule = config_.experts.router,
                        .bias = layer.router_bias,
                        .hidden = config_.hidden_size,
                        .tokens = batch.num_tokens(),
                        .padded = batch.may_be_padded() ? state_.step.header : nullptr,
                        .shared = layer.shared_choice};
  const auto& [gate_up, down, gate_up_bias, down_bias] = layer.experts;
  if (norm != nullptr && activation == Activation::kSilu && HasUngroupedProducts(routing, gate_up, down)) {
    return AddUngroupedExperts(routing, gate_up, down, scratch.gated, x.residual, next_gain, *norm, stream_);
  }
  const TileList tiles = RouteTokens(routing, norm, stream_);
  if (layer.expert_scales != nullptr) ScaleChoices(routing, layer.expert_scales, stream_);
  MultiplyGroups({gate_up, x.norm.scaled, scratch.gated, EndingOf(activation), scratch.routing.row_tokens,
                  norm != nullptr ? scratch.routing.norm_scales : nullptr, gate_up_bias},
                 tiles, stream_);
  MultiplyGroups({down, scratch.gated, scratch.outputs, GroupedEnding::kStore, nullptr, nullptr, down_bias,
                  /*follows_product=*/true},
                 tiles, stream_);
  AddExpertOutputs(routing, scratch.outputs, x.residual, norm != nullptr ? next_gain : nullptr, x.norm, stream_);
}

void ForwardPass::SumOverRanks(const BatchShape& batch) const {
  if (ranks_ != nullptr) ranks_->SumResidual(batch.num_tokens());
}

// An exchange need not be a kernel, and only a kernel can be overtaken.
Start ForwardPass::StartAfterSum() const { return ranks_ != nullptr ? Start::kAfterPrevious : Start::kEarly; }

Branch ForwardPass::BranchBefore(int32_t layer) const {
  const Activations& x = state_.activations;
  if (layer == 0) return {.trunk = x.trunk, .embedding_scale = config_.embedding_scale};
  const DeviceLayer& last = weights_.layers[layer - 1];
  return {.trunk = x.trunk,
          .gain = last.mlp_output_norm,
          .scalar = last.scalar,
          .inner_gain = last.routed_output_norm,
          .aside = x.aside};
}

RmsNorm ForwardPass::NormOf(const BatchShape& batch, float* input, const Bf16* gain) const {
  const DeferredNorm& norm = state_.activations.norm;
  return {.residual = input,
          .gain = gain,
          .output = norm.scaled,
          .hidden = config_.hidden_size,
          .epsilon = config_.norm_epsilon,
          .square_sums = IsFused(batch) ? norm.square_sums : nullptr};
}

void ForwardPass::NormaliseResidual(const BatchShape& batch, const Branch& branch, const Bf16* gain, int32_t tokens,
                                    const StepRow* gather) const {
  // The last fused product has done this already, unless other ranks have added to the residual since.
  if (IsFused(batch) && ranks_ == nullptr && branch.trunk == nullptr) return;
  RmsNorm norm = NormOf(batch, state_.activations.residual, gain);
  norm.gather = gather;
  norm.clears_residual = ranks_ != nullptr && !ranks_->carries_residual();
  if (branch.trunk == nullptr) return Normalise(norm, tokens, StartAfterSum(), stream_);
  JoinAndNormalise(branch, norm, tokens, StartAfterSum(), stream_);
}

void ForwardPass::EmbedTokens(const BatchShape& batch, const Bf16* deferred_gain) const {
  const Activations& x = state_.activations;
  const int32_t local_dims = config_.local_rotary.dims();
  const Embedding embedding{
      .table = weights_.embedding,
      .first_token = ranks_ != nullptr ? ranks_->first_token() : 0,
      .rotary = {weights_.inverse_frequencies, config_.rotary.dims() / 2, config_.rotary.amplitude, config_.head_dim,
                 x.rotations},
      .local_rotary = {weights_.local_frequencies, local_dims / 2, 1, local_dims, x.local_rotations},
      .query_scaling = config_.query_scaling,
      .live_tokens = batch.may_be_padded() ? 0 : batch.num_tokens(),
      .residual = x.residual,
      .query_scales = x.query_scales,
      .first_gain = deferred_gain,
      .norm = x.norm,
  };
  Embed(embedding, state_.slots, state_.step, batch.num_tokens(), stream_);
}

}  // namespace sfi::cuda
