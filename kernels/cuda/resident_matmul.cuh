#pragma once

#include "kernels/cuda/small_batch_product.cuh"

namespace sfi::cuda::small_batch {

// Whether a block's share of the weights fits its shared memory whole, and the input its registers.
bool SuitsResidentProduct(Ending ending, const Operands& operands);
void MultiplyResident(Ending ending, const Operands& operands, cudaStream_t stream);

}  // namespace sfi::cuda::small_batch
