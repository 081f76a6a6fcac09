#pragma once

#include "kernels/cuda/weight_matrix.h"

namespace sfi::cuda {

// Writes a quantised matrix to `target` in bf16, for cuBLAS, and returns that copy.
WeightMatrix WidenMatrix(const WeightMatrix& weights, Bf16* target, cudaStream_t stream);

}  // namespace sfi::cuda
