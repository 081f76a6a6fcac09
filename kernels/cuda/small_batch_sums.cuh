#pragma once

#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/small_batch_product.cuh"

namespace sfi::cuda::small_batch {

// One warp's share of a pass. Rows and tokens that its tile has to spare repeat the last real one.
template <int kTokenTiles>
class WarpSums {
 public:
  static constexpr int kFloats = kTokenTiles * 8 * kTileRows;

  // 4-bit weights are loaded eight bytes at a time, which is clear of bank conflicts if a half-warp has every other
  // row.
  __device__ WarpSums(const Product& product, bool is_int4)
      : first_panel_(Warp() / product.row_tiles),
        panel_step_(kWarps / product.row_tiles),
        lane_row_(is_int4 ? Lane() / 4 % 4 * 2 + Lane() / 16 : Lane() / 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_[i] = Min(Warp() % product.row_tiles * kTileRows + i * 8 + lane_row_, product.pass_rows - 1);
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
        const int block = ((first_panel + panel) * kPanelColumns<Fp8> + vector * kScaledVectorColumns) >>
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

  // Each quarter of a panel meets a panel of the input, of whose columns a lane has 16. Warps share out runs of
  // quarters. The loop is bound by its instructions as much as by memory. So with kWholeGroups, where a group is two
  // quarters, the scale multiplies their sums and not each weight.
  template <bool kWholeGroups>
  __device__ void AddInt4(const Product& product, uint32_t stage, int32_t first_panel) {
    constexpr uint32_t kQuarters = kInputPanels<Int4>;
    constexpr uint32_t kRun = Int4RunQuarters(kTokenTiles);
    const uint32_t end = kQuarters * Min(product.stage_panels, product.panels - first_panel);
    for (uint32_t first = kRun * first_panel_; first < end; first += kRun * panel_step_) {
#pragma unroll
      for (uint32_t half = 0; half < kRun; half += 2) {
        if constexpr (kWholeGroups) {
          const Int4Group groups[2] = {LoadGroup(product, stage, 0, first / 2, half / 2),
                                       LoadGroup(product, stage, 1, first / 2, half / 2)};
          float sums[kTokenTiles][4] = {};
#pragma unroll
          for (uint32_t quarter = half; quarter < half + 2; ++quarter)
            AddQuarter(product, stage, first, quarter, groups, CentreInt4, sums);
#pragma unroll
          for (int i = 0; i < 4 * kTokenTiles; ++i)
            sums_[0][i / 4][i % 4] += sums[i / 4][i % 4] * Int4Scale(groups[i % 4 / 2]);
        } else {
#pragma unroll
          for (uint32_t quarter = half; quarter < half + 2; ++quarter) {
            const uint32_t column = (first + quarter) * kPanelColumns<Bf16> + Lane() % 4 * kScaledVectorColumns;
            const uint32_t group = column >> product.weights.groups.column_shift;
            AddQuarter(product, stage, first, quarter,
                       {LoadGroup(product, stage, 0, group), LoadGroup(product, stage, 1, group)}, WidenInt4, sums_[0]);
          }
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
        exchange[Warp() * kFloats + token * kTileRows + i / 2 * 8 + lane_row_] = sums_[0][tile][i] + sums_[1][tile][i];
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
  // Group `first + next` of the stage for one of the lane's rows. Both must lie in one line.
  __device__ __forceinline__ Int4Group LoadGroup(const Product& product, uint32_t stage, int row, uint32_t first,
                                                 uint32_t next = 0) const {
    const uint32_t line = first / kLineGroups * product.pass_rows + rows_[row];
    return LoadShared<uint32_t>(stage + product.groups_offset + line * kGroupLineBytes +
                                (first % kLineGroups + next) * sizeof(Int4Group));
  }

  // Quarter `first + next` of the stage, where `first` starts a run.
  template <typename Widen>
  __device__ __forceinline__ void AddQuarter(const Product& product, uint32_t stage, uint32_t first, uint32_t next,
                                             const Int4Group (&groups)[2], Widen widen,
                                             float (&sums)[kTokenTiles][4]) const {
    constexpr uint32_t kQuarters = kInputPanels<Int4>;
    constexpr uint32_t kQuarterBytes = kLineBytes / kQuarters;
    const uint32_t quad = Lane() % 4;
    uint4 weights[2][2];  // [row][eight columns]
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint32_t line = stage + (first / kQuarters * product.pass_rows + rows_[i]) * kLineBytes;
      const auto words = LoadShared<uint2>(Swizzle(line + first % kQuarters * kQuarterBytes + quad * sizeof(uint2)) ^
                                           next * kQuarterBytes);
      weights[i][0] = widen(words.x, groups[i]);
      weights[i][1] = widen(words.y, groups[i]);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const uint32_t line =
          stage + product.input_offset + ((first + next) * product.tokens + tokens_[i / 2]) * kLineBytes;
      MultiplyAddVectors(sums[i / 2], weights[0][i % 2], weights[1][i % 2],
                         LoadShared<uint4>(Swizzle(line + quad * 2 * sizeof(uint4)) ^ i % 2 * sizeof(uint4)));
    }
  }

  int first_panel_;
  int panel_step_;
  int lane_row_;  // within eight
  int rows_[2];
  int tokens_[kTokenTiles];
  const uint32_t* factors_[2];
  float sums_[2][kTokenTiles][4] = {};  // two chains hide the instruction's latency
};

}  // namespace sfi::cuda::small_batch
