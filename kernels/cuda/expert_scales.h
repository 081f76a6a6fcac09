#pragma once

#include "kernels/cuda/routing.h"

namespace sfi::cuda {

// After RouteTokens: multiplies the weight of each choice by its expert's entry of `scales`.
void ScaleChoices(const Routing& routing, const float* scales, cudaStream_t stream);

}  // namespace sfi::cuda
