#pragma once

#include <cstdint>

#include "kernels/cuda/prefill_split.h"

// The kernels before and after the pieces of kernels/cuda/prefill_split.h.
namespace sfi::cuda {

struct DeviceSplits {
  const SplitChunk* chunks;  // on the device
  int32_t count;
  int32_t most_tokens;
};

// Copies each chunk's queries to the rows of all its pieces.
void SpreadQueries(const PrefillShape& shape, const DeviceSplits& splits, const PrefillOperands& operands,
                   cudaStream_t stream);

// Adds the pieces' outputs to their chunk's own, each weighted by its share of the softmax.
void MergePieces(const PrefillShape& shape, const DeviceSplits& splits, const PrefillOperands& operands,
                 cudaStream_t stream);

// Gives each head's sink its share of the softmax, in the outputs and the chunk_lse of these batch tokens.
void MergeSinks(const PrefillShape& shape, int32_t first_token, int32_t end_token, const PrefillOperands& operands,
                cudaStream_t stream);

}  // namespace sfi::cuda
