#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>

// The sizes of an attention head that kernels are compiled for. The config check and every dispatch follow this list.
// A new size also needs its FlashInfer instantiations, in kernels/cuda/flashinfer.
namespace sfi {

inline constexpr std::array<int32_t, 4> kHeadDims = {64, 128, 256, 512};  // ascending
inline constexpr int32_t kMaxHeadDim = kHeadDims.back();

// Calls use.template operator()<head_dim>(). That size must be in the list, and no larger than kLargest.
template <int32_t kLargest = kMaxHeadDim, size_t kIndex = 0, typename Use>
void WithHeadDim(int32_t head_dim, Use&& use) {
  if constexpr (kHeadDims[kIndex] < kLargest) {
    if (head_dim != kHeadDims[kIndex]) return WithHeadDim<kLargest, kIndex + 1>(head_dim, std::forward<Use>(use));
  }
  use.template operator()<kHeadDims[kIndex]>();
}

inline bool IsSupportedHeadDim(int32_t head_dim) {
  return std::find(kHeadDims.begin(), kHeadDims.end(), head_dim) != kHeadDims.end();
}

// 1 / sqrt(head_dim), by Newton's method, since std::sqrt is not constexpr.
template <int32_t kHeadDim>
inline constexpr float kSoftmaxScale = [] {
  double root = kHeadDim;
  for (int step = 0; step < 32; ++step) root = (root + kHeadDim / root) / 2;
  return static_cast<float>(1 / root);
}();

}  // namespace sfi
