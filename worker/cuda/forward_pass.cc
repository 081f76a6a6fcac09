#include "worker/cuda/forward_pass.h"

#include "kernels/cuda/token_ops.h"

namespace sfi::cuda {

ForwardPass::ForwardPass(const ModelConfig& config, const DeviceWeights& weights, const DeviceState& state,
                         const Blas& blas, cudaStream_t stream, bool overlap_selection)
    : config_(config),
      weights_(weights),
      state_(state),
      blas_(blas),
      stream_(stream),
      // Behind attention, which fills the GPU, the selection would wait until the layer after next needs its buffers.
      selection_stream_(overlap_selection ? CreateStream(/*priority=*/-1) : nullptr) {}

void ForwardPass::FindEchoes(int32_t decode_rows) const {
  FindEchoPages(state_.slots, state_.step, state_.echo, decode_rows, stream_);
  MaskEchoPages(state_.slots, state_.step, state_.pool, decode_rows, stream_);
}

void ForwardPass::Run(const BatchShape& batch) const {
  const bool can_fuse = HasSmallBatchProduct(config_.hidden_size) && HasSmallBatchProduct(config_.intermediate_size);
  if (can_fuse && batch.prefill == nullptr && batch.num_tokens() <= kSmallBatchTokens) {
    RunFused(batch);
  } else {
    RunWithBlas(batch);
  }
  AwaitSelection(batch, config_.num_layers - 1);
}

// Five kernels a layer.
void ForwardPass::RunFused(const BatchShape& batch) const {
  const Activations& x = state_.activations;
  const int32_t tokens = batch.num_tokens();
  EmbedTokens(batch, weights_.layers[0].attention_gain);
  for (int32_t index = 0; index < config_.num_layers; ++index) {
    const DeviceLayer& layer = weights_.layers[index];
    const Bf16* next_gain =
        index + 1 < config_.num_layers ? weights_.layers[index + 1].attention_gain : weights_.final_gain;
    AwaitSelection(batch, index - kSelectorInputs);
    ProjectNormed(layer.qkv, layer.qkv_bias, x.norm, tokens, x.qkv[index % kSelectorInputs], stream_);
    Attend(batch, index);
    ProjectIntoResidual(layer.output, x.attended, tokens, x.residual, layer.mlp_gain, x.norm, stream_);
    ProjectNormedAndGate(layer.gate_up, x.norm, tokens, x.gated, stream_);
    ProjectIntoResidual(layer.down, x.gated, tokens, x.residual, next_gain, x.norm, stream_);
  }
  ProjectNormedToLogits(weights_.lm_head, x.norm, tokens, x.logits, stream_);
}

void ForwardPass::RunWithBlas(const BatchShape& batch) const {
  const Activations& x = state_.activations;
  const int32_t tokens = batch.num_tokens();
  const auto normalise = [&](const Bf16* gain, const StepRow* gather, int32_t count) {
    Normalise({x.residual, gain, gather, x.norm.scaled, config_.hidden_size, config_.norm_epsilon}, count, stream_);
  };
  EmbedTokens(batch, nullptr);
  for (int32_t index = 0; index < config_.num_layers; ++index) {
    const DeviceLayer& layer = weights_.layers[index];
    Bf16* qkv = x.qkv[index % kSelectorInputs];
    AwaitSelection(batch, index - kSelectorInputs);
    normalise(layer.attention_gain, nullptr, tokens);
    blas_.Project(layer.qkv, x.norm.scaled, tokens, qkv);
    if (layer.qkv_bias != nullptr) AddBias(qkv, layer.qkv_bias, config_.qkv_width(), tokens, stream_);
    Attend(batch, index);
    blas_.ProjectAndAdd(layer.output, x.attended, tokens, x.residual);
    normalise(layer.mlp_gain, nullptr, tokens);
    blas_.Project(layer.gate_up, x.norm.scaled, tokens, x.gate_up);
    Gate(x.gate_up, x.gated, config_.intermediate_size, tokens, stream_);
    blas_.ProjectAndAdd(layer.down, x.gated, tokens, x.residual);
  }
  if (batch.sampling_rows == 0) return;
  normalise(weights_.final_gain, batch.prefill != nullptr ? state_.step.rows : nullptr, batch.sampling_rows);
  blas_.Project(weights_.lm_head, x.norm.scaled, batch.sampling_rows, x.logits);
}

void ForwardPass::EmbedTokens(const BatchShape& batch, const Bf16* deferred_gain) const {
  const Activations& x = state_.activations;
  const Embedding embedding{
      .table = weights_.embedding,
      .inverse_frequencies = weights_.inverse_frequencies,
      .rotary_amplitude = config_.rotary.amplitude,
      .hidden = config_.hidden_size,
      .head_dim = config_.head_dim,
      .live_tokens = batch.num_tokens() > batch.decode_rows ? batch.num_tokens() : 0,
      .residual = x.residual,
      .rotations = x.rotations,
      .first_gain = deferred_gain,
      .norm = x.norm,
  };
  Embed(embedding, state_.slots, state_.step, batch.num_tokens(), stream_);
}

void ForwardPass::Attend(const BatchShape& batch, int32_t layer) const {
  const Activations& x = state_.activations;
  const KvPool& pool = state_.pool;
  Bf16* qkv = x.qkv[layer % kSelectorInputs];
  const HeadTransform transform{weights_.layers[layer].query_gain, weights_.layers[layer].key_gain, x.rotations,
                                config_.norm_epsilon};
  const DecodeLayer decode{pool,
                           state_.slots,
                           state_.step,
                           state_.attention,
                           transform,
                           qkv,
                           x.attended,
                           state_.recorded[layer % kSelectorInputs],
                           config_.num_heads,
                           layer};
  if (batch.decode_rows > 0) DecodeAttention(decode, batch.may_be_long, stream_);
  if (const int32_t others = batch.num_tokens() - batch.decode_rows; others > 0) {
    PreparePrefillHeads({qkv, transform, config_.num_heads, layer, batch.decode_rows}, pool, state_.slots, state_.step,
                        others, stream_);
  }
  if (batch.verifies > 0) VerifyAttention(decode, batch.verifies, state_.verify_partials, stream_);
  if (batch.prefill != nullptr) batch.prefill->Attend(layer, qkv, x.attended);
  if (batch.may_select) StartSelection(batch, layer);
}

void ForwardPass::StartSelection(const BatchShape& batch, int32_t layer) const {
  const int turn = layer % kSelectorInputs;
  const SelectorLayer selection{
      .pool = state_.pool,
      .slots = state_.slots,
      .step = state_.step,
      .scratch = state_.selector,
      .recorded = state_.recorded[turn],
      .queries = batch.prompt_selects ? state_.activations.qkv[turn] : nullptr,
      .query_stride = config_.qkv_width(),
      .num_heads = config_.num_heads,
      .layer = layer,
  };
  if (selection_stream_ == nullptr) return SelectAndPack(selection, stream_);
  SFI_CUDA_CHECK(cudaEventRecord(attended_.get(), stream_));
  SFI_CUDA_CHECK(cudaStreamWaitEvent(selection_stream_.get(), attended_.get()));
  SelectAndPack(selection, selection_stream_.get());
  SFI_CUDA_CHECK(cudaEventRecord(selected_[turn].get(), selection_stream_.get()));
}

void ForwardPass::AwaitSelection(const BatchShape& batch, int32_t layer) const {
  if (!batch.may_select || selection_stream_ == nullptr || layer < 0) return;
  SFI_CUDA_CHECK(cudaStreamWaitEvent(stream_, selected_[layer % kSelectorInputs].get()));
}

}  // namespace sfi::cuda
