#pragma once

#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/small_batch_product.cuh"

namespace sfi::cuda::small_batch {

// One warp's share of a pass. Rows and tokens that its tile has to spare repeat the last real one.
template <int kTokenTiles>
class WarpSums {
 public:
  static constexpr int kFloats = kTokenTiles * 8 * kTileRows;

  __device__ explicit WarpSums(const Product& product)
      : first_panel_(Warp() / product.row_tiles), panel_step_(kWarps / product.row_tiles) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_[i] = Min(Warp() % product.row_tiles * kTileRows + i * 8 + Lane() / 4, product.pass_rows - 1);
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) tokens_[tile] = Min(tile * 8 + Lane() / 4, product.tokens - 1);
  }

  __device__ void Add(const Product& product, const char* stage) {
#pragma unroll 2
    for (int panel = first_panel_; panel < product.stage_panels; panel += panel_step_) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto load = [half](const char* tile, int line) {
          return *reinterpret_cast<const uint4*>(tile + TileOffset(line, Lane() % 4 * 2 + half));
        };
        const uint4 upper = load(stage, panel * product.pass_rows + rows_[0]);
        const uint4 lower = load(stage, panel * product.pass_rows + rows_[1]);
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          MultiplyAddVectors(sums_[half][tile], upper, lower,
                             load(stage + product.input_offset, panel * product.tokens + tokens_[tile]));
        }
      }
    }
  }

  // For FP8, before each pass.
  __device__ void FindFactors(const Product& product, const FactorTable& table, int32_t first, int32_t end_output) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      factors_[i] =
          table.Of(rows_[i] / product.pass_outputs, Min(first + rows_[i] % product.pass_outputs, end_output - 1));
    }
  }

  // A vector of these weights meets two of the input. `first_panel` is the stage's, within the matrix.
  __device__ void AddFp8(const Product& product, const char* stage, int32_t first_panel) {
    for (int panel = first_panel_; panel < Min(product.stage_panels, product.panels - first_panel);
         panel += panel_step_) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int vector = Lane() % 4 * 2 + half;
        const int block = ((first_panel + panel) * kPanelColumns<Fp8> + vector * kFp8VectorColumns) >>
                          product.weights.scales.column_shift;
        uint4 weights[2][2];  // [row][eight columns]
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 codes =
              *reinterpret_cast<const uint4*>(stage + TileOffset(panel * product.pass_rows + rows_[i], vector));
          weights[i][0] = WidenWeights({codes.x, codes.y}, factors_[i][block]);
          weights[i][1] = WidenWeights({codes.z, codes.w}, factors_[i][block]);
        }
#pragma unroll
        for (int i = 0; i < 2 * kTokenTiles; ++i) {
          const int line = (2 * panel + vector / 4) * product.tokens + tokens_[i / 2];
          const char* input = stage + product.input_offset + TileOffset(line, vector % 4 * 2 + i % 2);
          MultiplyAddVectors(sums_[i % 2][i / 2], weights[0][i % 2], weights[1][i % 2],
                             *reinterpret_cast<const uint4*>(input));
        }
      }
    }
  }

  // To exchange[warp][token][row of the tile].
  __device__ void MoveTo(float* exchange) {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int token = tile * 8 + Lane() % 4 * 2 + i % 2;
        exchange[Warp() * kFloats + token * kTileRows + i / 2 * 8 + Lane() / 4] = sums_[0][tile][i] + sums_[1][tile][i];
        sums_[0][tile][i] = sums_[1][tile][i] = 0;
      }
    }
  }

  __device__ static float Total(const Product& product, const float* exchange, int token, int row) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kWarps; ++i) {
      const int warp = row / kTileRows + i * product.row_tiles;
      if (warp < kWarps) total += exchange[warp * kFloats + token * kTileRows + row % kTileRows];
    }
    return total;
  }

 private:
  int first_panel_;
  int panel_step_;
  int rows_[2];
  int tokens_[kTokenTiles];
  const uint32_t* factors_[2];
  float sums_[2][kTokenTiles][4] = {};  // two chains hide the instruction's latency
};

}  // namespace sfi::cuda::small_batch
