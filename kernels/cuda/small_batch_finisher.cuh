#pragma once

#include "kernels/cuda/small_batch_sums.cuh"

namespace sfi::cuda::small_batch {

// A lane's share of one token's DeferredNorm::square_sums.
struct SquareSumParts {
  static_assert(kSquareSumParts == 8 * kWarpSize);
  float4 a;
  float4 b;

  __device__ static SquareSumParts Load(const DeferredNorm& norm, int32_t token) {
    const auto* parts = reinterpret_cast<const float4*>(norm.square_sums + token * kSquareSumParts);
    return {parts[Lane()], parts[kWarpSize + Lane()]};
  }
  // The norm's factor. The whole warp calls it.
  __device__ float Scale(const Product& product) const {
    const float squares = WarpReduce(((a.x + a.y) + (a.z + a.w)) + ((b.x + b.y) + (b.z + b.w)), Add{});
    return rsqrtf(__fdividef(squares, product.weights.inputs) + product.norm.epsilon);
  }
};

// Writes the block's part from the whole warp's `squares`, if the token exists.
__device__ inline void StoreSquareSum(const Product& product, int32_t token, float squares) {
  squares = WarpReduce(squares, Add{});
  if (Lane() == 0 && token < product.tokens) product.norm.square_sums[token * kSquareSumParts + blockIdx.x] = squares;
}

template <Ending kEnding>
__device__ void StoreOutput(const Product& product, int32_t index, float value, float per_output) {
  if constexpr (kEnding == Ending::kResidual) product.norm.scaled[index] = ToBf16(value * per_output);
  if constexpr (kEnding == Ending::kResidual || kEnding == Ending::kLogits) {
    static_cast<float*>(product.output)[index] = value;
  } else {
    static_cast<Bf16*>(product.output)[index] = ToBf16(value + per_output);
  }
}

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
      SquareSumParts parts[kTokenTiles];
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) {
        parts[tile] = SquareSumParts::Load(product_.norm, Min(Token(tile), product_.tokens - 1));
      }
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) scale_[tile] = parts[tile].Scale(product_);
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
      } else {
        value *= scale_[tile];
      }
      if constexpr (kEnding == Ending::kGate) {
        value = Silu(value) * total(product_.pass_outputs + column - first) * scale_[tile] * gate_factor_;
      }
      StoreOutput<kEnding>(product_, index, value, ToFloat(per_output_[i]));
    });
  }

  __device__ void FinishBlock() const {
    if constexpr (kEnding == Ending::kResidual) {
#pragma unroll
      for (int tile = 0; tile < kTokenTiles; ++tile) StoreSquareSum(product_, Token(tile), squares_[tile]);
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
