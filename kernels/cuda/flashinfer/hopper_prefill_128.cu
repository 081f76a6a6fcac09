#include "kernels/cuda/flashinfer/hopper_prefill.cuh"

namespace sfi::cuda {

template void RunHopperPrefill<128>(const PrefillLaunch&, cudaStream_t);

}  // namespace sfi::cuda
