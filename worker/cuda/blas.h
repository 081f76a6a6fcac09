#pragma once

#include <cstdint>

#include "kernels/cuda/weight_matrix.h"
#include "worker/cuda/resources.h"

struct cublasContext;

namespace sfi::cuda {

// cuBLAS's products with bf16 matrices. Inputs are [token][inputs], and outputs [token][outputs].
class Blas {
 public:
  Blas(DeviceArena& memory, cudaStream_t stream);
  ~Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;

  void Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, Bf16* output) const;
  void Project(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const;
  void ProjectAndAdd(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* output) const;

 private:
  cublasContext* handle_ = nullptr;
};

}  // namespace sfi::cuda
