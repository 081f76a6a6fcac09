#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/common/int4.h"
#include "kernels/cuda/instructions.cuh"

// How 4-bit weights become the bf16 operands of a product.
namespace sfi::cuda {

// The element type of a 4-bit matrix in templates.
struct Int4 {
  uint32_t word;
};

struct Mxfp4 : Int4 {};

template <typename Element>
inline constexpr bool kIsInt4 = std::is_base_of_v<Int4, Element>;

template <typename Element>
inline constexpr int32_t kElementBits = kIsInt4<Element> ? 4 : 8 * sizeof(Element);

template <typename Element>
inline constexpr bool kIsQuantized = kElementBits<Element> < 16;

// The stride of a matrix of so many columns.
template <typename Element>
SFI_HOST_DEVICE constexpr int32_t RowElements(int32_t columns) {
  return kIsInt4<Element> ? static_cast<int32_t>(Int4RowWords(columns)) : columns;
}

// Two codes less their zero point, over kInt4Shortfall, which is exact. They are the lowest four bits of each half of
// `bits`, or with kUpper the next four: a bf16 number is proportional to its bits while only the lowest eight are set.
template <bool kUpper>
__device__ __forceinline__ uint32_t CentreInt4Pair(uint32_t bits, Int4Group group) {
  constexpr uint32_t kFactor = (127 + (kUpper ? 116 : 120)) << 7;  // that power of two
  return MultiplyAddPairs(bits & (kUpper ? 0x00F000F0U : 0x000F000FU), kFactor << 16 | kFactor,
                          RepeatHalf<false>(group));
}

// The same for all of a word. Times Int4Scale they are its weights.
__device__ __forceinline__ uint4 CentreInt4(uint32_t word, Int4Group group) {
  return {CentreInt4Pair<false>(word, group), CentreInt4Pair<true>(word, group),
          CentreInt4Pair<false>(word >> 8, group), CentreInt4Pair<true>(word >> 8, group)};
}

__device__ __forceinline__ float Int4Scale(Int4Group group) { return HighFloat(group); }

// The eight weights of a word.
__device__ __forceinline__ uint4 WidenInt4(uint32_t word, Int4Group group) {
  const uint4 centred = CentreInt4(word, group);
  const auto scale = [group](uint32_t pair) { return MultiplyPairs(pair, RepeatHalf<true>(group)); };
  return {scale(centred.x), scale(centred.y), scale(centred.z), scale(centred.w)};
}

// Likewise. With its sign, exponent and mantissa in their places, a code is a bf16 number that is 2^126 times too
// small.
__device__ __forceinline__ uint4 WidenMxfp4(uint32_t word, Int4Group group) {
  constexpr uint32_t kFactor = (127 + 126) << 7;
  const auto widen = [group](uint32_t bits) {
    const uint32_t tiny = (bits & 0x00070007U) << 6 | (bits & 0x00080008U) << 12;
    return MultiplyPairs(MultiplyPairs(tiny, kFactor << 16 | kFactor), RepeatHalf<true>(group));
  };
  return {widen(word), widen(word >> 4), widen(word >> 8), widen(word >> 12)};
}

// Only an Int4 word's weights 2 * pair and 2 * pair + 1.
__device__ __forceinline__ uint32_t WidenInt4Pair(uint32_t word, uint32_t pair, Int4Group group) {
  return MultiplyPairs(CentreInt4Pair<false>(word >> 4 * pair, group), RepeatHalf<true>(group));
}

}  // namespace sfi::cuda
