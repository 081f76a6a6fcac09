#pragma once

// Marks a function that both executors share, so that the rule it states exists once.
#ifdef __CUDACC__
#define SFI_HOST_DEVICE __host__ __device__
#else
#define SFI_HOST_DEVICE
#endif

namespace sfi {

template <typename T>
SFI_HOST_DEVICE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
SFI_HOST_DEVICE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// std::min and std::max take references, which device code cannot bind to a constexpr host constant.
template <typename T>
SFI_HOST_DEVICE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
SFI_HOST_DEVICE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

}  // namespace sfi
