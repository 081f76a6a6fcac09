#pragma once

#include <cstdint>

#include "worker/cuda/blas.h"
#include "worker/cuda/device_state.h"

namespace sfi::cuda {

// The products of a step that cannot have the fused ones. Inputs are [token][inputs], and outputs [token][outputs].
// cuBLAS has no product of quantised weights with bf16 tokens, so a large batch has its matrix widened first.
class Projector {
 public:
  // Keeps references.
  Projector(const Blas& blas, const Activations& scratch, cudaStream_t stream)
      : blas_(blas), scratch_(scratch), stream_(stream) {}

  void Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const;
  void ProjectToLogits(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const;
  // The gate's rows lie above the up projection's. output[token][outputs / 2] = silu(gate) * up.
  void ProjectAndGate(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const;
  void ProjectAndAdd(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const;

 private:
  WeightMatrix InBf16(const WeightMatrix& weights) const;

  const Blas& blas_;
  const Activations& scratch_;
  cudaStream_t stream_;
};

}  // namespace sfi::cuda
