#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/matmul.h"
#include "worker/cpu/cpu_weights.h"

namespace sfi {

// The first half of a gated MLP.
class MlpActivator {
 public:
  explicit MlpActivator(MatMul& matmul) : matmul_(matmul) {}

  // `in` is [tokens][hidden size]. Returns the input of `mlp.down`, valid until the next call.
  std::span<float> Run(const CpuMlpWeights& mlp, const float* in, int32_t tokens);

 private:
  MatMul& matmul_;
  std::vector<float> gate_up_, activated_;
};

}  // namespace sfi
