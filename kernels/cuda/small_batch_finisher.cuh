#pragma once

#include "kernels/cuda/small_batch_sums.cuh"

namespace sfi::cuda::small_batch {

// Turns the sums of a pass into outputs. Warp w has tokens w and w + kWarps, and lane l outputs l and l + 32.
template <typename Element, Ending kEnding, int kTokenTiles>
class Finisher {
 public:
  __device__ Finisher(const Product& product, int32_t end_output, float gate_factor)
      : product_(product), end_output_(end_output), gate_factor_(gate_factor) {}

  // The three steps before Finish start its loads early.
  __device__ void LoadConstants(int32_t first) {
    if constexpr (kEnding == Ending::kStore || kEnding == Ending::kResidual) {
      if (product_.per_output == nullptr) return;
      ForEachOutput(first, [&](int, int i, int32_t column, int32_t) { per_output_[i] = product_.per_output[column]; });
    }
  }
  __device__ void LoadResidual(int32_t first) {
    if constexpr (kEnding == Ending::kResidual) {
      ForEachOutput(first, [&](int tile, int i, int32_t, int32_t index) {
        residual_[tile][i] = static_cast<const float*>(product_.output)[index];
      });
    }
  }
  __device__ void LoadNorm() {
    if constexpr (kEnding != Ending::kResidual) {
      static_assert(kSquareSumParts == 8 * kWarpSize);
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const int token = Min(Token(tile), product_.tokens - 1);
        const auto* parts = reinterpret_cast<const float4*>(product_.norm.square_sums + token * kSquareSumParts);
        const float4 a = parts[Lane()];
        const float4 b = parts[kWarpSize + Lane()];
        squares_[tile] = ((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w));
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        scale_[tile] = rsqrtf(WarpReduce(squares_[tile], Add{}) / product_.weights.inputs + product_.norm.epsilon);
      }
    }
  }

  __device__ void Finish(int32_t first, const float* exchange) {
    ForEachOutput(first, [&](int tile, int i, int32_t column, int32_t index) {
      const auto total = [&](int row) {
        return WarpSums<Element, kTokenTiles>::Total(product_, exchange, Token(tile), row);
      };
      float value = total(column - first);
      if constexpr (kEnding == Ending::kResidual) {
        value += residual_[tile][i];
        squares_[tile] += value * value;
        product_.norm.scaled[index] = ToBf16(value * ToFloat(per_output_[i]));
      } else {
        value *= scale_[tile];
      }
      if constexpr (kEnding == Ending::kGate) {
        value = Silu(value) * total(product_.pass_outputs + column - first) * scale_[tile] * gate_factor_;
      }
      if constexpr (kEnding == Ending::kResidual || kEnding == Ending::kLogits) {
        static_cast<float*>(product_.output)[index] = value;
      } else {
        static_cast<Bf16*>(product_.output)[index] = ToBf16(value + ToFloat(per_output_[i]));
      }
    });
  }

  __device__ void FinishBlock() const {
    if constexpr (kEnding == Ending::kResidual) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        const float squares = WarpReduce(squares_[tile], Add{});
        if (Lane() == 0 && Token(tile) < product_.tokens) {
          product_.norm.square_sums[Token(tile) * kSquareSumParts + blockIdx.x] = squares;
        }
      }
    }
  }

 private:
  static constexpr int kLaneOutputs = kMaxPassRows / RowsPerOutput(kEnding) / kWarpSize;

  __device__ static int Token(int tile) { return tile * kWarps<Element> + Warp(); }

  template <typename Use>
  __device__ void ForEachOutput(int32_t first, Use use) const {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < kLaneOutputs; ++i) {
        const int32_t column = first + i * kWarpSize + Lane();
        if (Token(tile) < product_.tokens && column < Min(first + product_.pass_outputs, end_output_)) {
          use(tile, i, column, Token(tile) * product_.width + column);
        }
      }
    }
  }

  const Product& product_;
  int32_t end_output_;
  float gate_factor_;
  Bf16 per_output_[kLaneOutputs] = {};
  float residual_[kTokenTiles][kLaneOutputs];
  float scale_[kTokenTiles];
  float squares_[kTokenTiles] = {};
};

}  // namespace sfi::cuda::small_batch
