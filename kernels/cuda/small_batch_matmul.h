#pragma once

#include <cstdint>

#include "kernels/cuda/weight_matrix.h"

// Products of a weight matrix with a few tokens, which stream the weights at the speed of memory. Each starts to load
// its weights while the kernel before it still runs, and has the work around it fused in.
namespace sfi::cuda {

inline constexpr int32_t kSmallBatchTokens = 16;
// More tokens than that take another kernel, which must then be the only one that writes their DeferredNorm in parts.
inline constexpr int32_t kMediumBatchTokens = 64;
inline constexpr int32_t kMediumBatchHidden = 12288;  // its widest residual
inline constexpr int32_t kSquareSumParts = 256;

// RMSNorm needs a whole token, which no block of a product has. So the product that writes the residual leaves it
// multiplied by the next norm's gain, with each block's sum of squares, and the next product divides its outputs.
struct DeferredNorm {
  Bf16* scaled;        // [token][hidden]
  float* square_sums;  // [kMediumBatchTokens][kSquareSumParts]; parts that no block writes stay zero
  float epsilon;
};

// Whether this GPU has these products for the matrix: it takes Hopper, and inputs of a multiple of 64. In FP8 with
// blocks under 128 wide, that is 128.
bool HasSmallBatchProduct(const WeightMatrix& weights);
// That also takes a build for 90a.
bool HasMediumBatchProduct(const WeightMatrix& weights);

// output[token][outputs] = weights * norm + bias, which may be null.
void ProjectNormed(const WeightMatrix& weights, const Bf16* bias, const DeferredNorm& input, int32_t tokens,
                   Bf16* output, cudaStream_t stream);
void ProjectNormedToLogits(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, float* output,
                           cudaStream_t stream);
// The gate's rows lie above the up projection's. output[token][outputs / 2] = silu(gate) * up.
void ProjectNormedAndGate(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, Bf16* output,
                          cudaStream_t stream);
// residual[token][outputs] += weights * input, and `next` for the norm with `next_gain`.
void ProjectIntoResidual(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* residual,
                         const Bf16* next_gain, const DeferredNorm& next, cudaStream_t stream);

}  // namespace sfi::cuda
