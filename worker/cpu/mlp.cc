#include "worker/cpu/mlp.h"

namespace sfi {

std::span<float> MlpActivator::Run(const CpuMlpWeights& mlp, const float* in, int32_t tokens) {
  const int64_t width = mlp.down.inputs();
  activated_.resize(tokens * width);
  const bool is_fused = mlp.activation == Activation::kSilu;
  gate_up_.resize(is_fused ? 0 : 2 * activated_.size());
  matmul_.Run(mlp.gate_up, in, tokens, MatMul::Mode::kAssign, (is_fused ? activated_ : gate_up_).data());
  const std::vector<float>& bias = mlp.gate_up_bias;
  for (int64_t token = 0; !is_fused && token < tokens; ++token) {
    const float* own = &gate_up_[token * 2 * width];
    for (int64_t i = 0; i < width; ++i) {
      activated_[token * width + i] = mlp.activation == Activation::kGelu
                                          ? Gelu(own[i]) * own[width + i]
                                          : ClampedGate(own[2 * i] + bias[2 * i], own[2 * i + 1] + bias[2 * i + 1]);
    }
  }
  return activated_;
}

}  // namespace sfi
