#pragma once

#include "kernels/cuda/warpgroup.cuh"
#include "kernels/cuda/wide_piece.cuh"

// Wide attention with Hopper's wgmma, for a bf16 cache. In each round, each of the four warps loads one page. The
// warpgroup then multiplies the round's 64 keys with 64 of the row's queries at a time. A query, which decode_work.h
// calls a column, is a row of the WarpgroupTile.
namespace sfi::cuda::by_warpgroup {

static_assert(kAttentionWarps * kPageTokens == kTileLines && kMaxColumns == 2 * kTileLines);

// Shared memory holds the ring buffer of pages, the queries, and the round's masks. Two blocks fit on an SM.
inline constexpr int kOperandBytes = 112 * 1024;
inline constexpr int kSharedBytes = kOperandBytes + sizeof(uint64_t);

// A stage of the ring has a tile for each panel of K and of V. Each warp fills its page's 16 rows of every tile.
template <int kHeadDim, int kTiles>
struct RoundRing : WarpRing<kHeadDim, Bf16> {
  static constexpr int kPanels = kHeadDim / kPanelColumns<Bf16>;
  static constexpr int kStageBytes = 2 * kPanels * kTileBytes;
  static constexpr int kStages = (kOperandBytes - kTiles * kPanels * kTileBytes) / kStageBytes;

  __device__ static int Offset(int row, int vector) {
    return (row / kPageTokens * kPanels + vector / 8) * kTileBytes + TileOffset(row % kPageTokens, vector % 8);
  }
};

template <int kHeadDim>
inline constexpr float kLogitScale = kLog2E* kSoftmaxScale<kHeadDim>;

template <typename Use>
__device__ __forceinline__ void ForEachSum(Use use) {
#pragma unroll
  for (int i = 0; i < WarpgroupTile::kSums; ++i) use(i);
}

// The online softmax of one tile of queries. A thread holds two queries, and a quarter of their keys.
template <int kHeadDim>
struct TileSoftmax {
  static constexpr int kPanels = kHeadDim / kPanelColumns<Bf16>;

  // Turns dot products into softmax weights. The running maximum is raised only when a logit exceeds it by a wide
  // margin, which spares most rounds the rescaling.
  __device__ __forceinline__ void Weigh(WarpgroupTile& dots) {
    constexpr float kHeadroom = 6;
    float peak[2] = {-INFINITY, -INFINITY};
    ForEachSum([&](int i) { peak[dots.Half(i)] = fmaxf(peak[dots.Half(i)], dots.sums[i]); });
    const auto rises = [&](int half) { return peak[half] * kLogitScale<kHeadDim> > sums[half].largest + kHeadroom; };
    if (__any_sync(kAllLanes, rises(0) || rises(1))) {
      Rescale(0, peak[0] * kLogitScale<kHeadDim>);
      Rescale(1, peak[1] * kLogitScale<kHeadDim>);
    }
    ForEachSum([&](int i) {
      dots.sums[i] = Exp2(fmaf(dots.sums[i], kLogitScale<kHeadDim>, -sums[dots.Half(i)].largest));
      sums[dots.Half(i)].total += dots.sums[i];
    });
  }

  __device__ __forceinline__ void Rescale(int half, float peak) {
    const float raised = fmaxf(sums[half].largest, WarpReduce<4>(peak, Larger{}));
    const float factor = Exp2(sums[half].largest - raised);
    sums[half] = {raised, sums[half].total * factor, sums[half].of_candidates * factor};
#pragma unroll
    for (WarpgroupTile& panel : values) {
      ForEachSum([&](int i) { panel.sums[i] *= panel.Half(i) == half ? factor : 1; });
    }
  }

  __device__ __forceinline__ void AddValues(const WarpgroupTile& weights, uint32_t value_tiles) {
    uint32_t pairs[WarpgroupTile::kSums / 2];
    ForEachSum([&](int i) {
      if (i % 2 == 0) pairs[i / 2] = PackBf16(weights.sums[i], weights.sums[i + 1]);
    });
#pragma unroll
    for (WarpgroupTile& panel : values) panel.Pin();
    BeginProducts();
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel)
      values[panel].AddWeightedLines(pairs, value_tiles + panel * kTileBytes);
    WaitForProducts();
#pragma unroll
    for (WarpgroupTile& panel : values) panel.Pin();
  }

  __device__ __forceinline__ void Store(const Wide& wide, const Piece& piece, int first_column) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float4 merged{sums[half].largest, WarpReduce<4>(sums[half].total, Add{}),
                          WarpReduce<4>(sums[half].of_candidates, Add{}), 0};
      const int column = first_column + WarpgroupTile::Row(half);
      if (column >= piece.NumColumns()) continue;
      float4* target = wide.Partial<kHeadDim>(blockIdx.y, piece.TokenOf(column), piece.HeadOf(column));
      if (Lane() % 4 == 0) target[kHeadDim / 4] = merged;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        ForEachSum([&](int i) {
          if (i % 4 != 2 * half) return;
          reinterpret_cast<float2*>(target)[(panel * kTileLines + WarpgroupTile::Column(i)) / 2] = {
              values[panel].sums[i], values[panel].sums[i + 1]};
        });
      }
    }
  }

  WarpgroupTile values[kPanels] = {};
  SoftmaxSums sums[2];
};

// Copies the queries to shared memory as [tile of columns][panel], with zeros past the last column.
template <int kHeadDim, int kTiles>
__device__ void LoadQueries(const DecodeLayer& layer, const Piece& piece, char* tiles) {
  constexpr int kVectors = kHeadDim / 8;
  const int vector = threadIdx.x % kVectors;
#pragma unroll
  for (int first = 0; first < kTiles * kTileLines; first += kWarpgroupThreads / kVectors) {
    const int column = first + threadIdx.x / kVectors;
    const int tile = first / kTileLines * (kVectors / 8) + vector / 8;
    *reinterpret_cast<uint4*>(tiles + tile * kTileBytes + TileOffset(column % kTileLines, vector % 8)) =
        column < piece.NumColumns() ? reinterpret_cast<const uint4*>(piece.Query<kHeadDim>(layer, column))[vector]
                                    : uint4{};
  }
}

// Applies the masks, causality and the summary's bias, which few rounds need. Bit i of `mask` is for key i.
template <int kHeadDim>
__device__ __forceinline__ void Amend(const DecodeLayer& layer, const Piece& piece, int32_t round, uint64_t mask,
                                      int first_column, WarpgroupTile& dots) {
  const int32_t summary_page = piece.SummaryItem() - round;
  const bool has_summary = summary_page >= 0 && summary_page < kAttentionWarps;
  if (mask == UINT64_MAX && !has_summary && round + kAttentionWarps <= piece.FirstNewItem()) return;
  const int32_t summary_key = summary_page * kPageTokens + piece.SummaryToken();
  const float bias = has_summary ? piece.SummaryBias(layer) * (kLog2E / kLogitScale<kHeadDim>) : 0;
  const uint64_t own_mask = mask >> WarpgroupTile::Column(0);
  ForEachSum([&](int i) {
    const int key = dots.Column(i);
    const bool hidden = (own_mask >> (i / 4 * 8 + i % 2) & 1U) == 0 ||
                        piece.IsLater(piece.PositionOf(round) + key, first_column + dots.Row(dots.Half(i)));
    dots.sums[i] = hidden ? -INFINITY : dots.sums[i] + (key == summary_key ? bias : 0);
  });
}

// Leaves the logits of the row's first token for the Selector. Its columns are the first of warp 0.
template <int kHeadDim>
__device__ __forceinline__ void Record(const DecodeLayer& layer, const Piece& piece, RecordedLogit* logits,
                                       int32_t round, const WarpgroupTile& dots) {
  if (dots.Row(0) >= piece.segment.num_heads) return;
  const StepRow& row = piece.row;
  const int32_t position = piece.PositionOf(round);
  const int32_t keys =
      Min(RoundUp(row.length, kPageTokens) - position, (piece.kv_split.end_item - round) * kPageTokens);
  RecordedLogit* target =
      logits + position +
      LogitOffset(row.scratch_token, row.length, layer.num_heads, piece.segment.first_head + dots.Row(0));
  ForEachSum([&](int i) {
    // Sum i + 1 is the next key's, and sum i + 4 that of the key 8 further on.
    if (i % 8 != 0 || dots.Column(i) >= keys) return;
    const auto pair = [&](int j) {
      return PackHalves(dots.sums[j] * kLogitScale<kHeadDim>, dots.sums[j + 4] * kLogitScale<kHeadDim>);
    };
    *reinterpret_cast<uint2*>(target + RecordedPlace(dots.Column(i))) = {pair(i), pair(i + 1)};
  });
}

__device__ __forceinline__ float WeightOfCandidates(const Piece& piece, int32_t round, const WarpgroupTile& weights) {
  float sum = 0;
  ForEachSum([&](int i) {
    const int32_t position = piece.PositionOf(round) + weights.Column(i);
    const bool counts = position >= piece.row.first_candidate && position < piece.row.end_candidate;
    if (weights.Half(i) == 0 && counts) sum += weights.sums[i];
  });
  return sum;
}

template <int kHeadDim, int kTiles>
__device__ __forceinline__ void AttendInTiles(const Wide& wide, const Piece& piece, char* shared) {
  using Ring = RoundRing<kHeadDim, kTiles>;
  using Stream = PageStream<kHeadDim, Bf16, Ring>;
  constexpr int kQueryBytes = Ring::kPanels * kTileBytes;  // of a tile of columns
  const DecodeLayer& layer = wide.layer;
  const int own_lines = Warp() * kPageTokens * kLineBytes;
  char* queries = shared + kOperandBytes - kTiles * kQueryBytes;
  auto* masks = reinterpret_cast<uint16_t*>(shared + kOperandBytes);
  auto pages = StartPages<Stream>(layer, piece, shared + own_lines);
  LoadQueries<kHeadDim, kTiles>(layer, piece, queries);
  const bool records = Warp() == 0 && IsRefresh(piece.row.kind);
  RecordedLogit* logits = records ? layer.OwnRecord().logits : nullptr;
  TileSoftmax<kHeadDim> softmax[kTiles];

  for (int32_t round = piece.kv_split.first_item; round < piece.kv_split.end_item; round += kAttentionWarps) {
    char* own_page = pages.Front();
    // Past the end of the block's range, the page is whatever shared memory held.
    const bool has_page = round + Warp() < piece.kv_split.end_item;
    if (!has_page || round + Warp() >= piece.FirstNewItem()) ZeroNonFiniteValues<Stream, Bf16>(own_page);
    const uint32_t own_mask = pages.FrontMask();
    if (Lane() == 0) masks[Warp()] = has_page ? own_mask : 0;
    PublishToProducts();
    __syncthreads();
    uint64_t mask;
    memcpy(&mask, __builtin_assume_aligned(masks, sizeof(mask)), sizeof(mask));
    const uint32_t keys = __shfl_sync(kAllLanes, SharedAddress(own_page) - own_lines, 0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      WarpgroupTile dots;
      BeginProducts();
#pragma unroll
      for (int panel = 0; panel < Ring::kPanels; ++panel) {
        dots.AddDotProducts(SharedAddress(queries) + tile * kQueryBytes + panel * kTileBytes, keys + panel * kTileBytes,
                            /*keeps=*/panel > 0);
      }
      WaitForProducts();
      dots.Pin();
      if (tile == 0 && records) Record<kHeadDim>(layer, piece, logits, round, dots);
      Amend<kHeadDim>(layer, piece, round, mask, tile * kTileLines, dots);
      softmax[tile].Weigh(dots);
      if (tile == 0 && records) softmax[0].sums[0].of_candidates += WeightOfCandidates(piece, round, dots);
      softmax[tile].AddValues(dots, keys + Ring::kPanels * kTileBytes);
    }
    __syncthreads();
    pages.Pop();
  }
#pragma unroll
  for (int tile = 0; tile < kTiles; ++tile) softmax[tile].Store(wide, piece, tile * kTileLines);
  __syncthreads();  // an empty piece has met no other barrier since it wrote its queries
}

template <int kHeadDim>
__device__ __forceinline__ void Attend(const Wide& wide, const Piece& piece, char* shared) {
  if constexpr (MostColumns(kHeadDim) > kTileLines) {
    if (piece.NumColumns() > kTileLines) return AttendInTiles<kHeadDim, 2>(wide, piece, shared);
  }
  AttendInTiles<kHeadDim, 1>(wide, piece, shared);
}

}  // namespace sfi::cuda::by_warpgroup
