#pragma once

#include "kernels/cuda/small_batch_product.cuh"

// The products of small_batch_matmul.h, for more than kSmallBatchTokens.
namespace sfi::cuda {

// Whether this is Hopper, and the build is for 90a.
bool HasWarpgroupProducts();

void MultiplyMediumBatch(small_batch::Ending ending, const small_batch::Operands& operands, cudaStream_t stream);

}  // namespace sfi::cuda
