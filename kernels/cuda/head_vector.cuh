#pragma once

#include <cstdint>

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/device_views.h"
#include "kernels/cuda/instructions.cuh"

namespace sfi::cuda {

// One head's query, key or value, spread over a warp so that a lane holds both members of each of its rotary pairs.
template <int kHeadDim>
struct HeadVector {
  static constexpr int kPairs = kHeadDim / 2 / kWarpSize;
  float low[kPairs];   // dimensions kPairs * lane + i
  float high[kPairs];  // their partners, kHeadDim / 2 further on

  __device__ static HeadVector Load(const Bf16* source) {
    HeadVector vector;
    LoadHalf(source, vector.low);
    LoadHalf(source + kHeadDim / 2, vector.high);
    return vector;
  }
  __device__ static HeadVector LoadIfAny(const Bf16* source) { return source != nullptr ? Load(source) : HeadVector{}; }
  // Cosines as `low`, sines as `high`. Without `rotations`, the identity.
  __device__ static HeadVector LoadRotation(const float2* rotations, int32_t batch_token) {
    HeadVector vector;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float2 rotation =
          rotations != nullptr ? rotations[batch_token * (kHeadDim / 2) + Lane() * kPairs + i] : float2{1, 0};
      vector.low[i] = rotation.x;
      vector.high[i] = rotation.y;
    }
    return vector;
  }

  __device__ void Store(Bf16* target) const {
    StoreHalf(low, target);
    StoreHalf(high, target + kHeadDim / 2);
  }

  // Stores it as the cache holds it, and returns the exponent of its scale.
  template <typename Element>
  __device__ int8_t StoreAs(Element* target) const {
    if constexpr (kIsFp8<Element>) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) largest = fmaxf(largest, fmaxf(fabsf(low[i]), fabsf(high[i])));
      const int32_t exponent = Fp8Exponent(WarpReduce(largest, Larger{}));
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        target[Lane() * kPairs + i] = EncodeFp8(low[i] * PowerOfTwo(-exponent));
        target[kHeadDim / 2 + Lane() * kPairs + i] = EncodeFp8(high[i] * PowerOfTwo(-exponent));
      }
      return static_cast<int8_t>(exponent);
    } else {
      Store(target);
      return 0;
    }
  }

  __device__ float SquareSum() const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) sum += low[i] * low[i] + high[i] * high[i];
    return WarpReduce(sum, Add{});
  }

  __device__ void Normalise(const HeadVector& gain, float epsilon) {
    const float scale = rsqrtf(SquareSum() / kHeadDim + epsilon);
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      low[i] *= scale * gain.low[i];
      high[i] *= scale * gain.high[i];
    }
  }

  __device__ void Normalise(float epsilon) { Scale(rsqrtf(SquareSum() / kHeadDim + epsilon)); }

  __device__ void Scale(float factor) {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      low[i] *= factor;
      high[i] *= factor;
    }
  }

  // See HeadTransform. With partial rotary, both members of a pair are in `low`, of two lanes.
  __device__ void Rotate(const HeadVector& rotation, int32_t partial_pairs) {
    if (partial_pairs > 0) {
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float partner = __shfl_xor_sync(kAllLanes, low[i], partial_pairs / kPairs);
        low[i] = low[i] * rotation.low[i] + partner * rotation.high[i];
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const float turned = low[i] * rotation.low[i] - high[i] * rotation.high[i];
      high[i] = high[i] * rotation.low[i] + low[i] * rotation.high[i];
      low[i] = turned;
    }
  }

 private:
  struct alignas(Max(kPairs / 2, 1) * sizeof(uint32_t)) Words {
    uint32_t at[Max(kPairs / 2, 1)];
  };

  __device__ static void LoadHalf(const Bf16* source, float (&half)[kPairs]) {
    if constexpr (kPairs == 1) {
      half[0] = ToFloat(source[Lane()]);
    } else {
      const Words words = reinterpret_cast<const Words*>(source)[Lane()];
#pragma unroll
      for (int i = 0; i < kPairs; ++i) half[i] = i % 2 == 0 ? LowFloat(words.at[i / 2]) : HighFloat(words.at[i / 2]);
    }
  }
  __device__ static void StoreHalf(const float (&half)[kPairs], Bf16* target) {
    if constexpr (kPairs == 1) {
      target[Lane()] = ToBf16(half[0]);
    } else {
      Words words;
#pragma unroll
      for (int i = 0; i < kPairs; i += 2) words.at[i / 2] = PackBf16(half[i], half[i + 1]);
      reinterpret_cast<Words*>(target)[Lane()] = words;
    }
  }
};

template <typename Element, int kHeadDim>
__device__ void CacheKey(const HeadVector<kHeadDim>& key, const KvPool& pool, int64_t cell, int32_t token) {
  const int8_t exponent = key.StoreAs(pool.Key<Element>(cell, token));
  const float norm = sqrtf(key.SquareSum());
  if (Lane() != 0) return;
  pool.tags[KvLayout::TagOffset(cell, token)].key_norm = norm;
  if (kIsFp8<Element>) pool.scales[KvLayout::TagOffset(cell, token)].key_exponent = exponent;
}

template <typename Element, int kHeadDim>
__device__ void CacheValue(const HeadVector<kHeadDim>& value, const KvPool& pool, int64_t cell, int32_t token) {
  const int8_t exponent = value.StoreAs(pool.Value<Element>(cell, token));
  if (kIsFp8<Element> && Lane() == 0) pool.scales[KvLayout::TagOffset(cell, token)].value_exponent = exponent;
}

}  // namespace sfi::cuda
