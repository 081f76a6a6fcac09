#include "worker/cuda/projector.h"

#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/token_ops.h"
#include "kernels/cuda/widen_weights.h"

namespace sfi::cuda {
namespace {

// Widening moves over four bytes for each weight, which only many tokens make up for.
bool StaysPacked(const WeightMatrix& weights, int32_t tokens) {
  return weights.is_quantized() && tokens <= static_cast<int32_t>(TileSize::kMedium);
}

}  // namespace

void Projector::Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const {
  if (StaysPacked(weights, tokens))
    return MultiplyOneGroup({weights, input, output, GroupedEnding::kStore}, tokens, stream_);
  blas_.Project(InBf16(weights), input, tokens, output);
}

void Projector::ProjectToLogits(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const {
  SFI_CHECK(!weights.is_quantized());
  blas_.Project(weights, input, tokens, output);
}

void Projector::ProjectAndGate(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const {
  if (StaysPacked(weights, tokens))
    return MultiplyOneGroup({weights, input, output, GroupedEnding::kGate}, tokens, stream_);
  blas_.Project(InBf16(weights), input, tokens, scratch_.gate_up);
  Gate(Activation::kSilu, scratch_.gate_up, output, weights.outputs / 2, tokens, stream_);
}

void Projector::ProjectAndAdd(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const {
  if (StaysPacked(weights, tokens))
    return MultiplyOneGroup({weights, input, output, GroupedEnding::kAdd}, tokens, stream_);
  blas_.ProjectAndAdd(InBf16(weights), input, tokens, output);
}

WeightMatrix Projector::InBf16(const WeightMatrix& weights) const {
  return weights.is_quantized() ? WidenMatrix(weights, scratch_.widened_weights, stream_) : weights;
}

}  // namespace sfi::cuda
