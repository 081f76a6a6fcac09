#pragma once

#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/small_batch_product.cuh"

namespace sfi::cuda::small_batch {

// One warp's share of a pass. Rows and tokens that its tile has to spare repeat the last real one.
template <typename Element, int kTokenTiles>
class WarpSums {
 public:
  static constexpr int kFloats = kTokenTiles * 8 * kTileRows;

  // 4-bit weights are loaded eight bytes at a time, which is clear of bank conflicts if a half-warp has every other
  // row.
  __device__ explicit WarpSums(const Product& product)
      : turn_(Warp() / product.row_tiles < product.turns ? Warp() / product.row_tiles : kNever),
        turns_(product.turns),
        lane_row_(kIsInt4<Element> ? Lane() / 4 % 4 * 2 + Lane() / 16 : Lane() / 4) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows_[i] = Min(Warp() % product.row_tiles * kTileRows + i * 8 + lane_row_, product.pass_rows - 1);
    }
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) tokens_[tile] = Min(tile * 8 + Lane() / 4, product.tokens - 1);
  }

  __device__ void Add(const Product& product, const char* stage) {
    int panel = turn_;
#pragma unroll 2
    for (; panel < product.stage_panels; panel += turns_) {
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
    turn_ = panel - product.stage_panels;
  }

  // For FP8, before each pass.
  __device__ void FindFactors(const Product& product, const FactorTable& table, int32_t first, int32_t end_output) {
    if (turn_ >= product.panels) return;  // a short term gives most warps no turn
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int32_t part = rows_[i] >= product.pass_outputs ? 1 : 0;
      factors_[i] = table.Of(part, Min(first + rows_[i] - part * product.pass_outputs, end_output - 1));
    }
  }

  // A vector of these weights meets two of the input. `first_panel` is the stage's, within the matrix. With
  // kWholePanels a panel has one scale, which multiplies its sums and not each weight.
  template <bool kWholePanels>
  __device__ void AddFp8(const Product& product, uint32_t stage, int32_t first_panel) {
    // Half of the lanes take their two vectors in the other order, which keeps the input clear of bank conflicts.
    const uint32_t quad = Lane() % 4;
    const uint32_t first_vector = quad * 2 + quad / 2;
    const int end = Min(product.stage_panels, product.panels - first_panel);
    int panel = turn_;
    for (; panel < end; panel += turns_) {
      const auto factor = [&](int row, uint32_t vector) {
        const uint32_t column = (first_panel + panel) * kPanelColumns<Fp8> + vector * kScaledVectorColumns;
        return factors_[row][column >> product.weights.scales.column_shift];
      };
      float panel_sums[2][kTokenTiles][4] = {};
#pragma unroll
      for (uint32_t half = 0; half < 2; ++half) {
        uint4 weights[2][2];  // [row][eight columns]
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t line = stage + (panel * product.pass_rows + rows_[i]) * kLineBytes;
          const auto codes = LoadShared<uint4>(Swizzle(line + first_vector * 16) ^ half * 16);
          const auto widen = [&](uint2 eight) {
            return kWholePanels ? PlaceWeights(eight) : WidenWeights(eight, factor(i, first_vector ^ half));
          };
          weights[i][0] = widen({codes.x, codes.y});
          weights[i][1] = widen({codes.z, codes.w});
        }
#pragma unroll
        for (uint32_t i = 0; i < 2 * kTokenTiles; ++i) {
          const uint32_t line =
              stage + product.input_offset + ((2 * panel + quad / 2) * product.tokens + tokens_[i / 2]) * kLineBytes;
          MultiplyAddVectors((kWholePanels ? panel_sums : sums_)[kTokenTiles == 1 ? i % 2 : 0][i / 2],
                             weights[0][i % 2], weights[1][i % 2],
                             LoadShared<uint4>(Swizzle(line + first_vector % 4 * 32) ^ (half * 2 + i % 2) * 16));
        }
      }
#pragma unroll
      for (int i = 0; kWholePanels && i < 4 * kTokenTiles; ++i) {
        const float sum = panel_sums[0][i / 4][i % 4];
        sums_[0][i / 4][i % 4] +=
            (kTokenTiles == 1 ? sum + panel_sums[1][0][i % 4] : sum) * HighFloat(factor(i % 4 / 2, 0));
      }
    }
    turn_ = panel - end;
  }

  // Each quarter of a panel meets a panel of the input, of whose columns a lane has 16. Warps share out runs of
  // quarters. The loop is bound by its instructions as much as by memory. So with kWholeGroups, where a group is two
  // quarters, the scale multiplies their sums and not each weight.
  template <bool kWholeGroups>
  __device__ void AddInt4(const Product& product, uint32_t stage, int32_t first_panel) {
    constexpr uint32_t kQuarters = kInputPanels<Int4>;
    constexpr uint32_t kRun = Int4RunQuarters(kTokenTiles);
    const uint32_t end = kQuarters * Min(product.stage_panels, product.panels - first_panel);
    uint32_t first = kRun * turn_;
    for (; first < end; first += kRun * turns_) {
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
    turn_ = static_cast<int>((first - end) / kRun);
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
    for (int i = 0; i < kWarps<Element>; ++i) {
      const int warp = row / kTileRows + i * product.row_tiles;
      if (warp < kWarps<Element>) total += exchange[warp * kFloats + token * kTileRows + row % kTileRows];
    }
    return total;
  }

 private:
  static constexpr int kNever = 1 << 28;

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

  // The warp's first panel, or run, in the next stage. Turns carry over, so that short stages keep all warps busy.
  int turn_;
  int turns_;
  int lane_row_;  // within eight
  int rows_[2];
  int tokens_[kTokenTiles];
  const uint32_t* factors_[2];
  float sums_[2][kTokenTiles][4] = {};  // two chains hide the instruction's latency
};

}  // namespace sfi::cuda::small_batch
