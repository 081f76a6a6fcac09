#pragma once

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/delta_net.h"
#include "kernels/cuda/four_floats.cuh"

// DeltaNet's work before and after the recurrence. A warp does it for one token of one value head, and a lane has four
// neighbouring dimensions.
namespace sfi::cuda {

static_assert(kDeltaHeadDim == 4 * kWarpSize && kConvolutionTaps == 4);
inline constexpr int kDeltaTail = kConvolutionTaps - 1;

__device__ inline const Bf16* ProjectedPart(const DeltaLayer& layer, int64_t token, int part, int32_t head) {
  return layer.projections + token * layer.shape.projection_width() + layer.shape.Channel(part, head);
}

__device__ inline DeltaGates GatesOf(const DeltaLayer& layer, int64_t token, int32_t head) {
  const int32_t heads = layer.shape.value_heads;
  const float* own = layer.gates + token * 2 * heads + head;
  return DeltaGates::Of(own[0], own[heads], layer.weights.log_rates[head], layer.weights.decay_biases[head]);
}

__device__ inline const Bf16* TapsOf(const DeltaLayer& layer, int part, int32_t head) {
  return layer.weights.convolution + layer.shape.Channel(part, head) * kConvolutionTaps;
}

// A lane's share of a token's part, or zeros for null.
__device__ inline uint2 LoadShare(const Bf16* part) {
  return part != nullptr ? reinterpret_cast<const uint2*>(part)[Lane()] : uint2{};
}

struct LaneTaps {
  float4 channels[4];

  __device__ static LaneTaps Load(const Bf16* part_taps) {
    const Bf16* own = part_taps + 4 * Lane() * kConvolutionTaps;
    return {{LoadFour(own), LoadFour(own + 4), LoadFour(own + 8), LoadFour(own + 12)}};
  }
};

// The token's query, key or value. share_of(back) gives LoadShare of that part of the token so many before it.
template <typename ShareOf>
__device__ __forceinline__ float4 Activate(const LaneTaps& taps, int part, ShareOf share_of) {
  float4 inputs[kConvolutionTaps];
#pragma unroll
  for (int tap = 0; tap < kConvolutionTaps; ++tap) {
    const uint2 pairs = share_of(kDeltaTail - tap);
    inputs[tap] = {LowFloat(pairs.x), HighFloat(pairs.x), LowFloat(pairs.y), HighFloat(pairs.y)};
  }
  const auto convolve = [&](int channel, float float4::*member) {
    const float4 w = taps.channels[channel];
    return Silu(w.x * inputs[0].*member + w.y * inputs[1].*member + w.z * inputs[2].*member + w.w * inputs[3].*member);
  };
  const float4 v{convolve(0, &float4::x), convolve(1, &float4::y), convolve(2, &float4::z), convolve(3, &float4::w)};
  if (part == 2) return v;
  const float scale = (part == 0 ? kDeltaQueryScale : 1) * rsqrtf(WarpReduce(SquareSum(v), Add{}) + kUnitLengthEpsilon);
  return {v.x * scale, v.y * scale, v.z * scale, v.w * scale};
}

__device__ inline Bf16* OutputOf(const DeltaLayer& layer, int64_t token, int32_t head) {
  return layer.output + token * layer.shape.value_width() + head * kDeltaHeadDim;
}

// Norms and gates what the query has read of the state. `z_part` and `gains` may be copies.
__device__ inline void WriteOutput(const DeltaLayer& layer, int64_t token, int32_t head, float4 read,
                                   const Bf16* z_part, const Bf16* gains) {
  const float4 z = LoadFour(z_part + 4 * Lane());
  const float4 gain = LoadFour(gains + 4 * Lane());
  const float scale = rsqrtf(WarpReduce(SquareSum(read), Add{}) / kDeltaHeadDim + layer.weights.epsilon);
  StoreProducts(read, {gain.x * Silu(z.x), gain.y * Silu(z.y), gain.z * Silu(z.z), gain.w * Silu(z.w)}, scale,
                OutputOf(layer, token, head) + 4 * Lane());
}

// A lane's share of one token's inputs, on their way from one place to another.
struct CarriedInput {
  uint2 parts[kDeltaParts];

  template <typename PartOf>
  __device__ static CarriedInput Load(PartOf part_of) {
    CarriedInput input;
#pragma unroll
    for (int part = 0; part < kDeltaParts; ++part) input.parts[part] = LoadShare(part_of(part));
    return input;
  }
  __device__ void Store(DeltaInput& target) const {
#pragma unroll
    for (int part = 0; part < kDeltaParts; ++part) reinterpret_cast<uint2*>(target.parts[part])[Lane()] = parts[part];
  }
};

}  // namespace sfi::cuda
