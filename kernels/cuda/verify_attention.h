#pragma once

#include <cstdint>

#include "kernels/cuda/decode_attention.h"

namespace sfi::cuda {

// The size of VerifyAttention's `partials`.
int64_t VerifyPartialFloats(int32_t max_verifies, int32_t num_heads, const KvLayout& layout);

// Dense causal attention for the step's `num_verifies` rows that verify drafts. It reads a row's context once for all
// its tokens, whose heads PreparePrefillHeads has prepared, and records the first token's logits if that one selects.
void VerifyAttention(const DecodeLayer& layer, int32_t num_verifies, float* partials, cudaStream_t stream);

}  // namespace sfi::cuda
