#pragma once

#include "kernels/cuda/device_views.h"
#include "kernels/cuda/small_batch_finisher.cuh"

// What one block of a small batch's product does.
namespace sfi::cuda::small_batch {

inline constexpr int kThreads = kMultiplyingThreads + kWarpSize;
// For the ring and the warps' sums. A multiprocessor then also holds the next kernel's block and one of the Selector.
inline constexpr int kSharedBytes = 108 * 1024;
inline constexpr int kMaxFactorBytes = 16 * 1024;  // of those, for an FP8 matrix's FactorTable
inline constexpr int kMaxStages = 8;
inline constexpr int kStagesInL2 = 2;  // past the ring's, that are fetched while the previous kernel runs

struct Ring {
  CopyBarrier filled[kMaxStages];
  CopyBarrier emptied[kMaxStages];
};

// Walks a block's work, and the ring with it.
struct Cursor {
  int32_t output;
  int32_t term = 0;
  int32_t panel = 0;
  int32_t stage = 0;
  uint32_t parity = 0;  // of the turns around the ring

  // True at the end of a term.
  __device__ bool Advance(const Product& product, int32_t terms) {
    if (++stage == product.num_stages) {
      stage = 0;
      parity ^= 1U;
    }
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

// By one thread. The first turn's weights do not wait for the previous kernel.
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

  const Cursor first{share.first_output};
  const int32_t end_output = share.end_output;
  Cursor ahead = first;
  for (; ahead.parity == 0 && ahead.output < end_output; ahead.Advance(product, share.Terms())) copy_weights(ahead);
  for (int i = 0; i < kStagesInL2 && ahead.output < end_output; ++i, ahead.Advance(product, share.Terms())) {
    PrefetchTileToL2(maps.weights, {ahead.output, part_of(ahead), ahead.panel}, ReadOncePolicy());
  }
  WaitForPrevious();
  bool first_turn = true;
  for (Cursor at = first; at.output < end_output; at.Advance(product, share.Terms())) {
    first_turn = first_turn && at.parity == 0;
    if (!first_turn) {
      ring.emptied[at.stage].Wait(at.parity ^ 1U);
      copy_weights(at);
    }
    ring.filled[at.stage].ArriveWithTile(maps.input, {share.InputRow(at.term), 0, at.panel * kInputPanels<Element>},
                                         stages + at.stage * product.stage_bytes + product.input_offset,
                                         product.tokens * product.stage_panels * kInputPanels<Element> * kLineBytes,
                                         OrdinaryPolicy());
  }
}

// The dynamic shared memory: the ring's stages, the warps' sums, the ring's barriers and any FactorTable.
template <int kTokenTiles>
struct SharedMemory {
  static constexpr int32_t kSumBytes = kWarps * WarpSums<kTokenTiles>::kFloats * sizeof(float);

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
  Ring& ring = SharedMemory<kTokenTiles>::Barriers(product);
  if (threadIdx.x == kMultiplyingThreads) PrefetchTileMap(maps.weights);
  if (kIsInt4<Element> && threadIdx.x == kMultiplyingThreads) PrefetchTileMap(maps.groups);
  if (threadIdx.x < product.num_stages) {
    ring.filled[threadIdx.x].Init(kIsInt4<Element> ? 3 : 2);
    ring.emptied[threadIdx.x].Init(kWarps);
  }
  __syncthreads();
}

// By all threads. It waits for the previous kernel once the first weights are on their way.
template <typename Element, Ending kEnding, int kTokenTiles, typename Share>
__device__ __forceinline__ void MultiplyShare(const Product& product, const TileMaps& maps, const Share& share) {
  char* stages = SharedMemory<kTokenTiles>::Stages();
  float* exchange = SharedMemory<kTokenTiles>::Exchange(product);
  Ring& ring = SharedMemory<kTokenTiles>::Barriers(product);
  if (Warp() == kWarps) {
    if (Lane() == 0) FillRing<Element>(product, maps, share, RowsPerOutput(kEnding), ring, stages);
    return;
  }
  Cursor at{share.first_output};
  const int32_t end_output = share.end_output;
  Finisher<kEnding, kTokenTiles> finisher(product, end_output, share.GateFactor());
  finisher.LoadConstants(at.output);
  WarpSums<kTokenTiles> sums(product, kIsInt4<Element>);
  const auto factors_of = [&](int32_t term) {
    const int32_t words = RowsPerOutput(kEnding) * product.factor_rows * product.weights.scales.across;
    return FactorTable(product.weights, RowsPerOutput(kEnding), share.first_output, product.factor_rows,
                       reinterpret_cast<uint32_t*>(&ring + 1) + term * words);
  };
  if constexpr (kIsFp8<Element>) {
    for (int32_t term = 0; term < share.Terms(); ++term) factors_of(term).template Fill<kWarps>(share.Matrix(term));
    SyncFirstThreads<kMultiplyingThreads>();
  }

  WaitForPrevious();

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
          sums.AddFp8(product, stage, at.panel);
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

    sums.MoveTo(exchange);
    SyncFirstThreads<kMultiplyingThreads>();
    finisher.Finish(first, exchange);
    if (at.output >= end_output) break;
    finisher.LoadConstants(at.output);
    finisher.LoadResidual(at.output);
    SyncFirstThreads<kMultiplyingThreads>();
  }
  finisher.FinishBlock();
}

}  // namespace sfi::cuda::small_batch
