// Without this, CUTLASS makes the product for a tile of 176 keys out of eleven small ones.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "kernels/cuda/flashinfer/hopper_prefill.cuh"

namespace sfi::cuda {

template void RunHopperPrefill<128>(const PrefillLaunch&, cudaStream_t);

}  // namespace sfi::cuda
