#include "kernels/cuda/expert_scales.h"
#include "kernels/cuda/instructions.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) ScaleChoicesKernel(Routing routing, const float* scales) {
  LetNextStart();
  WaitForPrevious();
  const int32_t index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= routing.LiveTokens() * routing.per_token) return;
  ExpertChoice& choice = routing.scratch.choices[index];
  choice.weight *= scales[choice.expert];
}

}  // namespace

void ScaleChoices(const Routing& routing, const float* scales, cudaStream_t stream) {
  const dim3 grid(CeilDiv(routing.tokens * routing.per_token, kThreads));
  Launch(ScaleChoicesKernel, {grid, kThreads, 0, Start::kEarly}, stream, routing, scales);
}

}  // namespace sfi::cuda
