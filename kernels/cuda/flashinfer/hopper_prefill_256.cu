#include "kernels/cuda/flashinfer/hopper_prefill.cuh"

namespace sfi::cuda {

template void RunHopperPrefill<256>(const PrefillLaunch&, cudaStream_t);

}  // namespace sfi::cuda
