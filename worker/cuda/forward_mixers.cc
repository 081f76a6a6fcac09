#include <algorithm>

#include "kernels/cuda/token_ops.h"
#include "kernels/cuda/window_attention.h"
#include "worker/cuda/forward_pass.h"

// The parts of ForwardPass that mix tokens: attention with its selection, and recurrent layers.
namespace sfi::cuda {

void ForwardPass::RunAttention(const BatchShape& batch, int32_t layer) const {
  const Activations& x = state_.activations;
  const DeviceLayer& weights = weights_.layers[layer];
  const int32_t kv_index = config_.KvIndex(layer);
  if (config_.gated_attention) Project(batch, weights.gates, nullptr, x.attention_gates);
  const bool has_pages = config_.layers[layer].has_pages();
  Project(batch, weights.qkv, weights.qkv_bias,
          has_pages ? x.qkv[kv_index % kSelectorLanes] : state_.unpaged.projections);
  has_pages ? AttendToPages(batch, layer, kv_index) : AttendToWindow(batch, layer);
  if (config_.gated_attention)
    GateOutputs(x.attended, x.attention_gates, config_.query_width(), batch.num_tokens(), stream_);
}

void ForwardPass::Recur(const BatchShape& batch, int32_t layer) const {
  const StateBuffers& buffers = state_.unpaged;
  const DeviceLayer& weights = weights_.layers[layer];
  const bool projects_gates = IsFused(batch) && !batch.is_wide;  // see GateProduct
  if (!projects_gates) ProjectToLogits(batch, weights.gates, batch.num_tokens(), buffers.gates);
  Project(batch, weights.qkv, nullptr, buffers.projections);
  const DeltaLayer delta{.shape = config_.delta,
                         .weights = {weights.convolution, weights.log_rates, weights.decay_biases, weights.delta_norm,
                                     config_.norm_epsilon},
                         .states = buffers.slots.heads + config_.FirstStateHead(layer),
                         .kept = buffers.kept + config_.FirstStateHead(layer),
                         .slot_heads = config_.num_state_heads(),
                         .projections = buffers.projections,
                         .gates = buffers.gates,
                         .output = state_.activations.attended};
  const GateProduct gates = projects_gates ? GateProduct{weights.gates, state_.activations.norm} : GateProduct{};
  if (batch.decode_rows > 0) DecodeDeltaNet(delta, gates, state_.step, batch.decode_rows, stream_);
  if (batch.prefill != nullptr) PrefillDeltaNet(delta, batch.prefill->tiled(), buffers.tiles, stream_);
}

HeadTransform ForwardPass::TransformOf(int32_t layer) const {
  const Activations& x = state_.activations;
  const LayerSpec& spec = config_.layers[layer];
  const float2* rotations = spec.local_rotary ? x.local_rotations : x.rotations;
  const int32_t rotary_dims = (spec.local_rotary ? config_.local_rotary : config_.rotary).dims();
  return {.query_gain = weights_.layers[layer].query_norm,
          .key_gain = weights_.layers[layer].key_norm,
          .rotations = spec.rotates ? rotations : nullptr,
          .epsilon = config_.norm_epsilon,
          .partial_pairs = rotary_dims < config_.HeadsOf(spec).head_dim ? rotary_dims / 2 : 0,
          .query_scale = spec.query_scale,
          .query_scales = x.query_scales,
          .norms_values = spec.norms_values,
          .sinks = weights_.layers[layer].sinks};
}

void ForwardPass::AttendToWindow(const BatchShape& batch, int32_t layer) const {
  const WindowLayer window{.shape = config_.window_shape(),
                           .transform = TransformOf(layer),
                           .rings = state_.unpaged.slots.rings + config_.FirstRingElement(layer),
                           .slot_elements = config_.num_ring_elements(),
                           .qkv = state_.unpaged.projections,
                           .output = state_.activations.attended};
  PrepareWindowHeads(window, batch.num_tokens(), stream_);
  const int32_t row_tokens = batch.is_wide ? std::min(batch.decode_tokens, kMaxRowTokens) : 1;
  if (batch.decode_rows > 0) DecodeWindow(window, state_.step, batch.decode_rows, row_tokens, stream_);
  if (batch.prefill != nullptr) PrefillWindow(window, batch.prefill->tiled(), stream_);
}

void ForwardPass::AttendToPages(const BatchShape& batch, int32_t layer, int32_t kv_index) const {
  const Activations& x = state_.activations;
  const KvPool& pool = state_.pool;
  Bf16* qkv = x.qkv[kv_index % kSelectorLanes];
  const HeadTransform transform = TransformOf(layer);
  const DecodeLayer decode{pool,
                           state_.slots,
                           state_.step.OfLayer(kv_index),
                           state_.attention,
                           transform,
                           qkv,
                           x.attended,
                           state_.recorded[kv_index % kSelectorLanes],
                           config_.num_heads,
                           kv_index};
  const int32_t narrow_tokens = batch.is_wide ? 0 : batch.decode_tokens;  // DecodeAttention prepares its own heads
  if (narrow_tokens > 0) DecodeAttention(decode, batch.may_be_long, stream_);
  if (const int32_t others = batch.num_tokens() - narrow_tokens; others > 0) {
    PreparePrefillHeads({qkv, transform, config_.num_heads, kv_index, narrow_tokens, batch.may_be_padded()}, pool,
                        state_.slots, state_.step, others, stream_);
  }
  if (batch.is_wide) WideAttention(decode, batch.decode_tokens, state_.wide_partials, stream_);
  if (batch.prefill != nullptr) batch.prefill->Attend(kv_index, qkv, transform.sinks, x.attended);
  if (SelectsAfter(batch, kv_index)) StartSelection(batch, kv_index);
}

bool ForwardPass::SelectsAfter(const BatchShape& batch, int32_t kv_index) const {
  return batch.may_select && (!batch.batches_all_layers || kv_index + kSelectorLanes >= config_.num_kv_layers());
}

// Exchanges all keep to the main stream, so that every rank makes them in one order.
bool ForwardPass::OverlapsSelection(const BatchShape& batch) const {
  return batch.may_select && overlaps_selection_ && !batch.selector_exchanges.any();
}

void ForwardPass::StartSelection(const BatchShape& batch, int32_t kv_index) const {
  const int turn = kv_index % kSelectorLanes;
  const SelectorLayer selection{
      .pool = state_.pool,
      .slots = state_.slots,
      .step = state_.step,
      .scratch = state_.selector[turn],
      .recorded = state_.recorded[turn],
      .queries = batch.prompt_selects ? state_.activations.qkv[turn] : nullptr,
      .query_stride = config_.qkv_width(),
      .num_heads = config_.num_heads,
      .layer = kv_index,
  };
  if (!OverlapsSelection(batch)) return SelectAndPack(selection, batch.selector_exchanges, stream_);
  const SelectorLane& lane = lanes_[turn];
  SFI_CUDA_CHECK(cudaEventRecord(attended_.get(), stream_));
  SFI_CUDA_CHECK(cudaStreamWaitEvent(lane.stream.get(), attended_.get()));
  Select(selection, {}, lane.stream.get());
  SFI_CUDA_CHECK(cudaEventRecord(lane.selected.get(), lane.stream.get()));
  Pack(selection, lane.stream.get());
  SFI_CUDA_CHECK(cudaEventRecord(lane.packed.get(), lane.stream.get()));
}

void ForwardPass::AwaitSelection(const BatchShape& batch, int32_t kv_index) const {
  if (!OverlapsSelection(batch) || kv_index < 0 || !SelectsAfter(batch, kv_index)) return;
  SFI_CUDA_CHECK(cudaStreamWaitEvent(stream_, lanes_[kv_index % kSelectorLanes].selected.get()));
}

void ForwardPass::AwaitPacking(const BatchShape& batch) const {
  for (int32_t lane = 0; OverlapsSelection(batch) && lane < std::min(kSelectorLanes, config_.num_kv_layers()); ++lane) {
    SFI_CUDA_CHECK(cudaStreamWaitEvent(stream_, lanes_[lane].packed.get()));
  }
}

}  // namespace sfi::cuda
