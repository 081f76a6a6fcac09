#pragma once

#include "kernels/cuda/routing.h"

// A mixture for so few tokens that they hardly share experts. Nothing is grouped then: the GPU is divided among the
// tokens' choices, and two kernels lead from the router's logits to the residual.
namespace sfi::cuda {

// The matrices are the first expert's, and the others' follow them.
bool HasUngroupedProducts(const Routing& routing, const WeightMatrix& gate_up, const WeightMatrix& down);

// residual[token][hidden] += the weighted sum of the token's experts. `norm` is read, and then written for the norm
// with `next_gain`. `gated` is scratch of [token][choice][an expert's width].
void AddUngroupedExperts(const Routing& routing, const WeightMatrix& gate_up, const WeightMatrix& down, Bf16* gated,
                         float* residual, const Bf16* next_gain, const DeferredNorm& norm, cudaStream_t stream);

}  // namespace sfi::cuda
