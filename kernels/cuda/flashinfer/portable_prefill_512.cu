#include "kernels/cuda/flashinfer/portable_prefill.cuh"

namespace sfi::cuda {

template void RunPortablePrefill<512>(const PrefillLaunch&, cudaStream_t);

}  // namespace sfi::cuda
