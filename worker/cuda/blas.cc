#include "worker/cuda/blas.h"

#include <cublas_v2.h>

namespace sfi::cuda {
namespace {

void Check(cublasStatus_t status, const char* call) {
  if (status != CUBLAS_STATUS_SUCCESS) Die(__FILE__, __LINE__, call, cublasGetStatusString(status));
}

// cuBLAS counts in columns, so it sees output' = weights * input' with both sides transposed.
void Multiply(cublasHandle_t handle, const WeightMatrix& weights, const Bf16* input, int32_t tokens, float keep,
              void* output, cudaDataType output_type) {
  const float one = 1.0F;
  Check(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, weights.outputs, tokens, weights.inputs, &one, weights.data,
                     CUDA_R_16BF, weights.inputs, input, CUDA_R_16BF, weights.inputs, &keep, output, output_type,
                     weights.outputs, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
        "cublasGemmEx");
}

}  // namespace

Blas::Blas(DeviceArena& memory, cudaStream_t stream) {
  // With a workspace of its own cuBLAS allocates nothing inside a graph.
  constexpr int64_t kWorkspaceBytes = int64_t{32} << 20U;
  auto* workspace = memory.Allocate<std::byte>(kWorkspaceBytes);
  if (workspace == nullptr) return;
  Check(cublasCreate(&handle_), "cublasCreate");
  Check(cublasSetStream(handle_, stream), "cublasSetStream");
  Check(cublasSetWorkspace(handle_, workspace, kWorkspaceBytes), "cublasSetWorkspace");
  Check(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "cublasSetMathMode");
}

Blas::~Blas() {
  if (handle_ != nullptr) cublasDestroy(handle_);
}

void Blas::Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const {
  Multiply(handle_, weights, input, tokens, 0.0F, output, CUDA_R_16BF);
}

void Blas::Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const {
  Multiply(handle_, weights, input, tokens, 0.0F, output, CUDA_R_32F);
}

void Blas::ProjectAndAdd(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const {
  Multiply(handle_, weights, input, tokens, 1.0F, output, CUDA_R_32F);
}

}  // namespace sfi::cuda
