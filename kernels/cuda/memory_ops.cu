#include "kernels/common/random_weight.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/memory_ops.h"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kPerThread = 8;

__device__ int64_t Element(int i) { return (int64_t{blockIdx.x} * kPerThread + i) * kThreads + threadIdx.x; }

LaunchShape ShapeFor(int64_t count) {
  return {dim3(static_cast<uint32_t>(CeilDiv<int64_t>(count, kThreads * kPerThread))), kThreads};
}

__device__ void Draw(const RandomRectangle& source, int64_t index, Fp8& target) {
  target = RandomFp8Weight(source.key, index);
}

// Two roundings, as on the CPU.
__device__ void Draw(const RandomRectangle& source, int64_t index, Bf16& target) {
  target = ToBf16(source.fp8 ? DecodeFp8(RandomFp8Weight(source.key, index)) * kRandomFp8Scale
                             : __fadd_rn(source.center, RandomWeight(source.key, index)));
}

template <typename Target>
__global__ void FillRandomKernel(Target* target, RandomRectangle source) {
  for (int i = 0; i < kPerThread && Element(i) < source.size; ++i) {
    const int64_t row = Element(i) / source.columns;
    Draw(source, source.first + row * (source.matrix_columns - source.columns) + Element(i), target[Element(i)]);
  }
}

__global__ void ReadKernel(const uint4* data, int64_t count, uint32_t* sink) {
  uint32_t folded = 0;
#pragma unroll
  for (int i = 0; i < kPerThread; ++i) {
    const uint4 vector = __ldcs(data + Min(Element(i), count - 1));
    folded ^= vector.x ^ vector.y ^ vector.z ^ vector.w;
  }
  if (folded == 0x5F1D0C3BU) *sink = folded;  // hardly ever, but the compiler must keep the loads
}

}  // namespace

void FillRandom(Bf16* target, const RandomRectangle& source, cudaStream_t stream) {
  Launch(FillRandomKernel<Bf16>, ShapeFor(source.size), stream, target, source);
}

void FillRandom(Fp8* target, const RandomRectangle& source, cudaStream_t stream) {
  Launch(FillRandomKernel<Fp8>, ShapeFor(source.size), stream, target, source);
}

void ReadEverything(const void* data, size_t bytes, uint32_t* sink, cudaStream_t stream) {
  const auto count = static_cast<int64_t>(bytes / sizeof(uint4));
  Launch(ReadKernel, ShapeFor(count), stream, static_cast<const uint4*>(data), count, sink);
}

}  // namespace sfi::cuda
