#pragma once

#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/tile_copy.cuh"

// Every multiprocessor has one block, and every block an equal share of the outputs, which it computes in passes of up
// to 64 weight rows. A pass streams through a ring in shared memory, and each stage of the ring holds some columns of
// the pass's rows and of the input. One thread keeps the ring full, and the other warps multiply.
namespace sfi::cuda::small_batch {

// Widening is bound by the latency of its instructions, which more warps hide.
template <typename Element>
inline constexpr int kWarps = kIsQuantized<Element> ? 12 : 8;
template <typename Element>
inline constexpr int kMultiplyingThreads = kWarps<Element>* kWarpSize;
inline constexpr int kTileRows = 16;
inline constexpr int kMaxPassRows = 64;

enum class Ending : uint8_t { kStore, kLogits, kGate, kResidual };

// A gated output has two weight rows. A pass holds its gate rows, then their partners.
constexpr int RowsPerOutput(Ending ending) { return ending == Ending::kGate ? 2 : 1; }

// The input's panels for one of the weights.
template <typename Element>
inline constexpr int kInputPanels = kPanelColumns<Element> / kPanelColumns<Bf16>;

// A stage of a 4-bit matrix also holds its groups, in lines of this many, as [line of a row][row].
inline constexpr int kLineGroups = 4;
inline constexpr int kGroupLineBytes = kLineGroups * sizeof(Int4Group);

// How many quarters of a 4-bit panel a warp takes at once. With many tokens, a stage has too few panels for a whole
// one.
constexpr int Int4RunQuarters(int token_tiles) { return token_tiles == 1 ? 4 : 2; }

struct Operands {
  WeightMatrix weights;
  const Bf16* input;
  const Bf16* per_output;  // the bias or the next gain
  void* output;
  DeferredNorm norm;  // read, or with kResidual written
  int32_t tokens;
};

struct Product : Operands {
  int32_t width;  // outputs of a token
  int32_t pass_outputs;
  int32_t pass_rows;
  int32_t row_tiles;  // warp w has tile w % row_tiles
  int32_t turns;      // how many warps of a tile take turns at its panels; any others stay idle
  int32_t panels;     // of the weights, as are those of a stage
  int32_t stage_panels;
  int32_t input_offset;   // within a stage, after the weights
  int32_t groups_offset;  // after the input
  int32_t group_lines;    // of a row in a stage
  int32_t stage_bytes;
  int32_t num_stages;
  int32_t factor_rows;  // see FactorTable
};

}  // namespace sfi::cuda::small_batch
