#pragma once

#include "kernels/cuda/wide_piece.cuh"

// Wide attention with warp-level MMA, for any GPU and cache type. In each round, each of the four warps loads one page.
// If a row has few queries, each warp multiplies all of them with its own page. Otherwise the warps form two or four
// groups, and each group takes a share of the queries over every page.
namespace sfi::cuda::by_warps {

// Leaves each warp's partial results in `shared`, in place of the rings: [warp][its columns][kPartialFloats].
template <int kHeadDim, typename Element, int kTiles>
__device__ void AttendToPiece(const DecodeLayer& layer, const Piece& piece, int groups,
                              PageStream<kHeadDim, Element>& pages, char* shared) {
  using Softmax = WarpSoftmax<kHeadDim, Element, kTiles>;
  using Stream = Softmax::Stream;
  constexpr int kRingBytes = Stream::kStages * Stream::kStageBytes;
  constexpr int kWarpColumns = kTiles * kTileHeads;
  __shared__ uint32_t masks[kAttentionWarps];
  const StepRow& row = piece.row;
  const int first_column = Warp() % groups * kWarpColumns;
  const int first_page = Warp() / groups * groups;  // of each round
  Softmax softmax(piece.NumColumns() - first_column,
                  [&](int own) { return piece.Query<kHeadDim>(layer, first_column + own); });
  const LogitRecorder recorder(layer, row, piece.segment, first_column == 0);
  const int32_t summary_item = piece.SummaryItem();
  const int32_t first_new = piece.FirstNewItem();
  const int32_t end_item = piece.kv_split.end_item;
  const auto meet = [groups] { groups > 1 ? __syncthreads() : __syncwarp(); };

  for (int32_t round = piece.kv_split.first_item; round < end_item; round += kAttentionWarps) {
    char* own_page = pages.Front();
    if (round + Warp() >= first_new) ZeroNonFiniteValues<Stream, Element>(own_page);
    const uint32_t own_mask = pages.FrontMask();
    if (Lane() == 0) masks[Warp()] = own_mask;
    meet();
    for (int i = first_page; i < Min(first_page + groups, end_item - round); ++i) {
      const uint32_t mask = masks[i];
      if (mask == 0) continue;
      const char* page = own_page + (i - Warp()) * kRingBytes;
      const int32_t position = piece.PositionOf(round + i);
      typename Softmax::Logits logits;
      softmax.Multiply(page, logits);
      if (round + i == summary_item) Softmax::AddBias(piece.SummaryToken(), piece.SummaryBias(layer), logits);
      recorder.Record(position, logits[0]);
      if (round + i >= first_new) {
        Softmax::ForEachLogit([&](int tile, int j) {
          if (piece.IsLater(position + Softmax::TokenOf(j), first_column + Softmax::ColumnOf(tile, j))) {
            logits[tile][j] = -INFINITY;
          }
        });
      }
      softmax.Accumulate(page, mask, CandidatesInPage(row, position), logits);
    }
    meet();
    pages.Pop();
  }
  __syncthreads();
  softmax.Store(reinterpret_cast<float*>(shared) + Warp() * kWarpColumns * kPartialFloats<kHeadDim>,
                piece.NumColumns() - first_column);
  __syncthreads();
}

// Merges the results of the warps that had the same columns, and leaves them for MergeKernel.
template <int kHeadDim>
__device__ void StorePiece(const Wide& wide, const Piece& piece, int groups, int warp_columns, const char* shared) {
  constexpr int kSlices = kHeadDim / 4;
  const int slice = threadIdx.x % kSlices;
  for (int column = threadIdx.x / kSlices; column < piece.NumColumns();
       column += kAttentionWarps * kWarpSize / kSlices) {
    MergedSlice merged;
    for (int turn = 0; turn < kAttentionWarps; turn += groups) {
      const float4* part = reinterpret_cast<const float4*>(shared) + (turn * warp_columns + column) * (kSlices + 1);
      merged.Add(part[slice], part[kSlices]);
    }
    float4* target = wide.Partial<kHeadDim>(blockIdx.y, piece.TokenOf(column), piece.HeadOf(column));
    target[slice] = merged.values;
    if (slice == 0) target[kSlices] = merged.PackedSums();
  }
  __syncthreads();
}

template <int kHeadDim, typename Element>
__device__ void Attend(const Wide& wide, const Piece& piece, char* shared) {
  using Stream = PageStream<kHeadDim, Element>;
  constexpr int kMaxWarpTiles = MostColumns(kHeadDim) / kTileHeads / kAttentionWarps;
  const DecodeLayer& layer = wide.layer;
  auto pages = StartPages<Stream>(layer, piece, shared + Warp() * Stream::kStages * Stream::kStageBytes);
  const int tiles = CeilDiv(piece.NumColumns(), kTileHeads);
  const int groups = tiles <= kMaxWarpTiles ? 1 : tiles <= 2 * kMaxWarpTiles ? 2 : 4;
  const int warp_tiles = CeilDiv(tiles, groups);
  static_assert(kMaxWarpTiles == 1 || kMaxWarpTiles == 2 || kMaxWarpTiles == 4);
  if (warp_tiles == 1)
    AttendToPiece<kHeadDim, Element, 1>(layer, piece, kMaxWarpTiles == 1 ? groups : 1, pages, shared);
  if constexpr (kMaxWarpTiles >= 2) {
    if (warp_tiles == 2)
      AttendToPiece<kHeadDim, Element, 2>(layer, piece, kMaxWarpTiles == 2 ? groups : 1, pages, shared);
  }
  if constexpr (kMaxWarpTiles == 4) {
    if (warp_tiles == 3) AttendToPiece<kHeadDim, Element, 3>(layer, piece, groups, pages, shared);
    if (warp_tiles == 4) AttendToPiece<kHeadDim, Element, 4>(layer, piece, groups, pages, shared);
  }
  StorePiece<kHeadDim>(wide, piece, groups, warp_tiles * kTileHeads, shared);
}

template <int kHeadDim, typename Element>
size_t SharedBytes() {
  using Stream = PageStream<kHeadDim, Element>;
  return Max<size_t>(kAttentionWarps * Stream::Stages(Gpu().code_architecture) * Stream::kStageBytes,
                     MostColumns(kHeadDim) * kPartialFloats<kHeadDim> * sizeof(float));
}

}  // namespace sfi::cuda::by_warps
