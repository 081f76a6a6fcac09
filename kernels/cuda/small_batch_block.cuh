#pragma once

#include "kernels/cuda/device_views.h"
#include "kernels/cuda/small_batch_finisher.cuh"

// What one block of a small batch's product does.
namespace sfi::cuda::small_batch {

template <typename Element>
inline constexpr int kThreads = kMultiplyingThreads<Element> + kWarpSize;
// On a multiprocessor: this kernel's, the next one's, and if there are registers for it, one of the Selector.
template <typename Element>
inline constexpr int kBlocksAtOnce = kIsQuantized<Element> ? 2 : 3;
// For the ring and the warps' sums.
inline constexpr int kSharedBytes = 108 * 1024;
inline constexpr int kMaxFactorBytes = 16 * 1024;  // of those, for an FP8 matrix's FactorTable
inline constexpr int kMaxStages = 12;              // and no more than kWarps
inline constexpr int kStagesInL2 = 2;              // past the ring's, that are fetched while the previous kernel runs

struct Ring {
  CopyBarrier filled[kMaxStages];
  CopyBarrier emptied[kMaxStages];
};

// Walks a block's work, and the ring with it.
struct Cursor : RingPlace {
  int32_t output;
  int32_t term = 0;
  int32_t panel = 0;

  __device__ explicit Cursor(int32_t first_output) : output(first_output) {}

  // True at the end of a term.
  __device__ bool Advance(const Product& product, int32_t terms) {
    RingPlace::Advance(product.num_stages);
    panel += product.stage_panels;
    if (panel < product.panels) return false;
    panel = 0;
    if (terms == 1 || ++term == terms) {
      term = 0;
      output += product.pass_outputs;
    }
    return true;
  }
};

struct TileMaps {
  CUtensorMap weights;
  CUtensorMap input;
  CUtensorMap groups;  // only for 4-bit weights
};

// A block's part of a launch: some outputs of a sum of terms, each the product of one of the maps' matrices with the
// input from some row on. This one has a single term, and a mixture has its own type with the same members.
struct PlainShare {
  int32_t first_output;
  int32_t end_output;

  __device__ static int32_t Terms() { return 1; }
  __device__ static int32_t Matrix(int32_t /*term*/) { return 0; }
  __device__ static int32_t InputRow(int32_t /*term*/) { return 0; }
  __device__ static float GateFactor() { return 1; }  // multiplies the outputs of Ending::kGate
};

template <typename Element, typename Share>
__device__ __forceinline__ void CopyInput(const Product& product, const TileMaps& maps, const Share& share,
                                          const Cursor& at, Ring& ring, char* stages) {
  ring.filled[at.stage].ArriveWithTile(maps.input, {share.InputRow(at.term), 0, at.panel * kInputPanels<Element>},
                                       stages + at.stage * product.stage_bytes + product.input_offset,
                                       product.tokens * product.stage_panels * kInputPanels<Element> * kLineBytes,
                                       OrdinaryPolicy());
}

// By one thread. The first turn's weights do not wait for the previous kernel, and its input is left to MultiplyShare.
template <typename Element, typename Share>
__device__ void FillRing(const Product& product, const TileMaps& maps, const Share& share, int32_t parts, Ring& ring,
                         char* stages) {
  const auto part_of = [&](const Cursor& at) { return share.Matrix(at.term) * parts; };
  const auto copy_weights = [&](const Cursor& at) {
    char* stage = stages + at.stage * product.stage_bytes;
    ring.filled[at.stage].ArriveWithTile(maps.weights, {at.output, part_of(at), at.panel}, stage,
                                         product.pass_rows * product.stage_panels * kLineBytes, ReadOncePolicy());
    if constexpr (kIsInt4<Element>) {
      // Later stages have the rest of these cache lines.
      const int32_t line = (at.panel * kPanelColumns<Int4> >> product.weights.groups.column_shift) / kLineGroups;
      ring.filled[at.stage].ArriveWithTile(maps.groups, {at.output, part_of(at), line}, stage + product.groups_offset,
                                           product.pass_rows * product.group_lines * kGroupLineBytes, OrdinaryPolicy());
    }
  };
  PrefetchTileMap(maps.input);

  const int32_t end_output = share.end_output;
  Cursor at{share.first_output};
  for (; at.parity == 0 && at.output < end_output; at.Advance(product, share.Terms())) copy_weights(at);
  Cursor ahead = at;
  for (int i = 0; i < kStagesInL2 && ahead.output < end_output; ++i, ahead.Advance(product, share.Terms())) {
    PrefetchTileToL2(maps.weights, {ahead.output, part_of(ahead), ahead.panel}, ReadOncePolicy());
  }
  WaitForPrevious();
  for (; at.output < end_output; at.Advance(product, share.Terms())) {
    ring.emptied[at.stage].Wait(at.parity ^ 1U);
    CopyInput<Element>(product, maps, share, at, ring, stages);
    copy_weights(at);
  }
}

// The dynamic shared memory: the ring's stages, the warps' sums, the ring's barriers and any FactorTable.
template <typename Element, int kTokenTiles>
struct SharedMemory {
  static constexpr int32_t kSumBytes = kWarps<Element> * WarpSums<Element, kTokenTiles>::kFloats * sizeof(float);

  __device__ static char* Stages() {
    extern __shared__ __align__(kTileAlignment) char stages[];
    return stages;
  }
  __device__ static float* Exchange(const Product& product) {
    return reinterpret_cast<float*>(Stages() + product.num_stages * product.stage_bytes);
  }
  __device__ static Ring& Barriers(const Product& product) {
    return *reinterpret_cast<Ring*>(Exchange(product) + kSumBytes / sizeof(float));
  }
};

// By all threads, before MultiplyShare.
template <typename Element, int kTokenTiles>
__device__ __forceinline__ void PrepareRing(const Product& product, const TileMaps& maps) {
  Ring& ring = SharedMemory<Element, kTokenTiles>::Barriers(product);
  if (threadIdx.x == kMultiplyingThreads<Element>) PrefetchTileMap(maps.weights);
  if (kIsInt4<Element> && threadIdx.x == kMultiplyingThreads<Element>) PrefetchTileMap(maps.groups);
  if (threadIdx.x < product.num_stages) {
    ring.filled[threadIdx.x].Init(kIsInt4<Element> ? 3 : 2);
    ring.emptied[threadIdx.x].Init(kWarps<Element>);
  }
  __syncthreads();
}

// By all threads. It waits for the previous kernel once the first weights are on their way.
template <typename Element, Ending kEnding, int kTokenTiles, typename Share>
__device__ __forceinline__ void MultiplyShare(const Product& product, const TileMaps& maps, const Share& share) {
  char* stages = SharedMemory<Element, kTokenTiles>::Stages();
  float* exchange = SharedMemory<Element, kTokenTiles>::Exchange(product);
  Ring& ring = SharedMemory<Element, kTokenTiles>::Barriers(product);
  if (Warp() == kWarps<Element>) {
    if (Lane() == 0) FillRing<Element>(product, maps, share, RowsPerOutput(kEnding), ring, stages);
    return;
  }
  Cursor at{share.first_output};
  const int32_t end_output = share.end_output;
  Finisher<Element, kEnding, kTokenTiles> finisher(product, end_output, share.GateFactor());
  finisher.LoadConstants(at.output);
  WarpSums<Element, kTokenTiles> sums(product);
  const auto factors_of = [&](int32_t term) {
    const int32_t words = RowsPerOutput(kEnding) * product.factor_rows * product.weights.scales.across;
    return FactorTable(product.weights, RowsPerOutput(kEnding), share.first_output, product.factor_rows,
                       reinterpret_cast<uint32_t*>(&ring + 1) + term * words);
  };
  // Each of the last warps fetches a stage's first input. TMA works in order, so where the previous kernel has ended
  // already, the filling thread would put them all behind the weights.
  const int32_t own_stage = kWarps<Element> - 1 - Warp();
  Cursor own = at;
#pragma unroll 1
  while (own_stage < product.num_stages && own.stage < own_stage) own.Advance(product, share.Terms());
  const bool fetches = Lane() == 0 && own_stage < product.num_stages && own.output < end_output;
  if constexpr (kIsFp8<Element>) {
    for (int32_t term = 0; term < share.Terms(); ++term) {
      factors_of(term).template Fill<kWarps<Element>>(share.Matrix(term));
    }
  }

  WaitForPrevious();

  if (fetches) CopyInput<Element>(product, maps, share, own, ring, stages);
  __syncwarp();
  if constexpr (kIsFp8<Element>) SyncFirstThreads<kMultiplyingThreads<Element>>();
  finisher.LoadResidual(at.output);
  finisher.LoadNorm();

  while (at.output < end_output) {
    const int32_t first = at.output;
    for (int32_t term = 0; term < share.Terms(); ++term) {
      if constexpr (kIsFp8<Element>) sums.FindFactors(product, factors_of(term), first, end_output);
      do {
        ring.filled[at.stage].Wait(at.parity);

        const char* stage = stages + at.stage * product.stage_bytes;
        if constexpr (kIsFp8<Element>) {
          if (1 << product.weights.scales.column_shift >= kPanelColumns<Fp8>) {
            sums.template AddFp8<true>(product, SharedAddress(stage), at.panel);
          } else {
            sums.template AddFp8<false>(product, SharedAddress(stage), at.panel);
          }
        } else if constexpr (!kIsInt4<Element>) {
          sums.Add(product, stage);
        } else if (1 << product.weights.groups.column_shift == kMaxInt4Group) {
          sums.template AddInt4<true>(product, SharedAddress(stage), at.panel);
        } else {
          sums.template AddInt4<false>(product, SharedAddress(stage), at.panel);
        }
        __syncwarp();
        if (Lane() == 0) ring.emptied[at.stage].Arrive();
      } while (!at.Advance(product, share.Terms()));
    }

    if (first != share.first_output) SyncFirstThreads<kMultiplyingThreads<Element>>();  // the last pass has been read
    sums.MoveTo(exchange);
    SyncFirstThreads<kMultiplyingThreads<Element>>();
    finisher.Finish(first, exchange);
    if (at.output >= end_output) break;
    finisher.LoadConstants(at.output);
    finisher.LoadResidual(at.output);
  }
  finisher.FinishBlock();
}

}  // namespace sfi::cuda::small_batch
