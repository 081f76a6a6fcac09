#pragma once

#include <cstdint>

#include "kernels/common/window.h"
#include "kernels/cuda/device_views.h"
#include "kernels/cuda/tiled_chunks.h"

// The kernels of kernels/common/window.h.
namespace sfi::cuda {

struct WindowLayer {
  WindowShape shape;
  HeadTransform transform;
  Bf16* rings;            // this layer's, in slot 0
  int64_t slot_elements;  // of all layers' rings
  Bf16* qkv;
  Bf16* output;  // [batch token][head][head_dim]
};

// Comes first: norms and rotates the queries and keys of the batch in place.
void PrepareWindowHeads(const WindowLayer& layer, int32_t tokens, cudaStream_t stream);

// `rows` may be padded past the step's decode rows, each of which has at most `row_tokens` tokens.
void DecodeWindow(const WindowLayer& layer, const Step& step, int32_t rows, int32_t row_tokens, cudaStream_t stream);

void PrefillWindow(const WindowLayer& layer, const TiledChunks& prefill, cudaStream_t stream);

}  // namespace sfi::cuda
