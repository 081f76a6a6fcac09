#pragma once

#include <cstdint>

#include "kernels/cuda/runtime.h"

// One function for each PTX instruction that CUDA C++ does not spell.
namespace sfi::cuda {

#ifdef __CUDA_ARCH__
inline constexpr int32_t kCompiledArchitecture = __CUDA_ARCH__ / 10;
#else
inline constexpr int32_t kCompiledArchitecture = 0;
#endif

// The two halves of Start::kEarly. Every thread of such a kernel waits, or its successor could overtake both.
__device__ __forceinline__ void LetNextStart() {
  if constexpr (kCompiledArchitecture >= 90) asm volatile("griddepcontrol.launch_dependents;");
}
__device__ __forceinline__ void WaitForPrevious() {
  if constexpr (kCompiledArchitecture >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

__device__ __forceinline__ float ToFloat(Bf16 value) { return __uint_as_float(uint32_t{value} << 16); }
__device__ __forceinline__ float LowFloat(uint32_t pair) { return __uint_as_float(pair << 16); }
__device__ __forceinline__ float HighFloat(uint32_t pair) { return __uint_as_float(pair & 0xFFFF0000U); }
__device__ __forceinline__ uint32_t PackBf16(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
__device__ __forceinline__ Bf16 ToBf16(float value) { return static_cast<Bf16>(PackBf16(value, 0.0F)); }

__device__ __forceinline__ uint32_t PackHalves(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// a * b + c for two bf16 numbers each, with one rounding.
__device__ __forceinline__ uint32_t MultiplyAddPairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Two products of bf16 numbers, subnormal ones too. sm_80 has them only with a sum, here of -0.
__device__ __forceinline__ uint32_t MultiplyPairs(uint32_t a, uint32_t b) {
  return MultiplyAddPairs(a, b, 0x80008000U);
}

// The lower or the upper number of a pair, twice. Arithmetic on pairs can do this to its operands for free.
template <bool kUpper>
__device__ __forceinline__ uint32_t RepeatHalf(uint32_t pair) {
  if constexpr (kUpper) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(pair));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(pair));
  }
  return pair;
}

// Bytes kFirst and kFirst + 1, each extended to 16 bits by its sign.
template <uint32_t kFirst>
__device__ __forceinline__ uint32_t ExtendBytes(uint32_t bytes) {
  uint32_t pair;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(bytes), "n"(0x9180U + 0x1111U * kFirst));
  return pair;
}

// The same for bytes 2 * pair and 2 * pair + 1 of eight.
__device__ __forceinline__ uint32_t ExtendBytePair(uint2 bytes, uint32_t pair) {
  uint32_t extended;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(extended) : "r"(bytes.x), "r"(bytes.y), "r"(0x9180U + 0x2222U * pair));
  return extended;
}

// Four e4m3 numbers as two pairs of fp16.
__device__ __forceinline__ uint2 Fp8ToHalves(uint32_t codes) {
  uint2 pairs;
  if constexpr (kCompiledArchitecture >= 89) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(codes));
  } else {
    // One bit lower, the exponent and significand read as an fp16 number 256 times too small.
    const auto widen = [](uint32_t spread) {
      const uint32_t size = spread >> 1 & 0x3F803F80U;
      // Only NaN, whose seven bits are all set, carries into the exponent's top bit.
      uint32_t pair = (spread & 0x80008000U) | size | ((size + 0x00800080U) & 0x40004000U);
      asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5C005C00U));
      return pair;
    };
    pairs = {widen(__byte_perm(codes, 0, 0x1404)), widen(__byte_perm(codes, 0, 0x3424))};
  }
  return pairs;
}

// Eight e4m3 numbers times `scale`, in bf16.
__device__ __forceinline__ uint4 Fp8ToBf16(uint2 codes, float scale) {
  const auto rescale = [scale](uint32_t halves) {
    float low, high;
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
        : "=f"(low), "=f"(high)
        : "r"(halves));
    return PackBf16(low * scale, high * scale);
  };
  const uint2 first = Fp8ToHalves(codes.x);
  const uint2 second = Fp8ToHalves(codes.y);
  return {rescale(first.x), rescale(first.y), rescale(second.x), rescale(second.y)};
}

inline constexpr float kLog2E = 1.44269504F;
inline constexpr float kNoLogit = -1e30F;  // finite, so that an empty part of a softmax merges without NaN

__device__ __forceinline__ float Exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float Silu(float x) { return __fdividef(x, 1.0F + __expf(-x)); }

__device__ __forceinline__ void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Relaxed accesses that all blocks see. Each word is atomic, but not the four together.
__device__ __forceinline__ uint4 LoadFromGpu(const uint4* source) {
  uint4 v;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(source)
               : "memory");
  return v;
}
__device__ __forceinline__ void StoreForGpu(uint4* target, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.u32 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(v.x), "r"(v.y), "r"(v.z),
               "r"(v.w)
               : "memory");
}

__device__ __forceinline__ uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// From a SharedAddress, for loops in which adding the base of a pointer would count.
template <typename Words>
__device__ __forceinline__ Words LoadShared(uint32_t address) {
  Words v;
  if constexpr (sizeof(Words) == sizeof(uint4)) {
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address));
  } else if constexpr (sizeof(Words) == sizeof(uint2)) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address));
  } else {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address));
  }
  return v;
}

__device__ __forceinline__ void StoreShared(uint32_t address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value) : "memory");
}

// For data that a step reads once, so that it does not push the activations out of L2.
__device__ __forceinline__ uint64_t ReadOncePolicy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

__device__ __forceinline__ uint64_t OrdinaryPolicy() {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}

// A barrier for the block's first kThreads threads.
template <int kThreads>
__device__ __forceinline__ void SyncFirstThreads() {
  asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
}

// Starts to copy 16 bytes to shared memory. Without `read` it writes zeros and leaves the source alone.
// With a policy, CUDA 13.0 makes an illegal instruction of it if part of `target` is in a uniform register.
// tests/cuda/test_machine_code.py looks for that.
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source, bool read, uint64_t policy) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(read ? 16 : 0), "l"(policy)
               : "memory");
}
__device__ __forceinline__ void CopyAsync(uint32_t target, const void* source, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(read ? 16 : 0)
               : "memory");
}
__device__ __forceinline__ void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Returns when all but the warp's latest kPending groups have landed.
template <int kPending>
__device__ __forceinline__ void WaitForWarpCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
  __syncwarp();
}

__device__ __forceinline__ uint4 LoadMatrices(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}
__device__ __forceinline__ uint4 LoadMatricesTransposed(uint32_t row_address) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(row_address)
               : "memory");
  return m;
}
__device__ __forceinline__ uint32_t TransposeMatrix(uint32_t matrix) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(matrix));
  return transposed;
}

// c[16][8] += a[16][16] * b[16][8] in bf16. With g = lane / 4 and t = lane % 4, a lane holds
//   a: (g, 2t..), (g + 8, 2t..), (g, 2t + 8..), (g + 8, 2t + 8..)    b: (2t.., g), (2t + 8.., g)
//   c: (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1)
__device__ __forceinline__ void MultiplyAdd(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// The same over 8 columns, with the first half of a and of b.
__device__ __forceinline__ void MultiplyAddEight(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

// MultiplyAdd in fp16.
__device__ __forceinline__ void MultiplyAddHalves(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}

// MultiplyAdd over 32 columns, of which each lane holds any 8, the same in rows g and g + 8 of a and in b. A dot
// product does not mind the order of its terms, so operands can come straight from 16-byte loads.
__device__ __forceinline__ void MultiplyAddVectors(float (&c)[4], uint4 upper, uint4 lower, uint4 b) {
  MultiplyAdd(c, {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
  MultiplyAdd(c, {upper.z, lower.z, upper.w, lower.w}, b.z, b.w);
}

}  // namespace sfi::cuda
