#pragma once

#include <cstdint>

#include "kernels/cuda/prefill_tiles.h"

// FlashInfer's kernels. Each head size is in a file of its own, since one takes a minute or more to compile.
namespace sfi::cuda {

// Of `operands`, the kernels use no scratch.
struct PrefillLaunch {
  PrefillShape shape;
  PrefillPass pass;
  PrefillOperands operands;
  bool causal;
  float* lse;  // [token][num_heads]; null if it is not wanted
};

template <int kHeadDim>
void RunHopperPrefill(const PrefillLaunch& launch, cudaStream_t stream);
template <int kHeadDim>
void RunPortablePrefill(const PrefillLaunch& launch, cudaStream_t stream);

}  // namespace sfi::cuda
