#include "kernels/cuda/device_views.h"
#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/small_batch_matmul.h"
#include "kernels/cuda/tile_copy.cuh"

// Every multiprocessor has one block, and every block an equal share of the outputs, which it computes in passes of up
// to 64 weight rows. A pass streams through a ring in shared memory, and each stage of the ring holds some columns of
// the pass's rows and of the input. One thread keeps the ring full, and eight warps multiply.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kMultiplyingThreads = kWarps * kWarpSize;
constexpr int kThreads = kMultiplyingThreads + kWarpSize;
constexpr int kTileRows = 16;
constexpr int kMaxPassRows = 64;
// For the ring and the warps' sums. A multiprocessor then also holds the next kernel's block and one of the Selector.
constexpr int kSharedBytes = 108 * 1024;
constexpr int kMaxFactorBytes = 16 * 1024;  // of those, for an FP8 matrix's FactorTable
constexpr int kMaxStages = 8;
constexpr int kStagesInL2 = 2;  // past the ring's, that are fetched while the previous kernel runs

enum class Ending : uint8_t { kStore, kLogits, kGate, kResidual };

// A gated output has two weight rows. A pass holds its gate rows, then their partners.
constexpr int RowsPerOutput(Ending ending) { return ending == Ending::kGate ? 2 : 1; }

// The input's panels for one of the weights.
template <typename Element>
constexpr int kInputPanels = kPanelColumns<Element> / kPanelColumns<Bf16>;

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
  int32_t row_tiles;  // 1, 2 or 4: warp w has tile w % row_tiles, and shares its panels with the others that do
  int32_t panels;     // of the weights, as are those of a stage
  int32_t stage_panels;
  int32_t input_offset;  // within a stage, after the weights
  int32_t stage_bytes;
  int32_t num_stages;
  int32_t factor_rows;  // see FactorTable
};

struct Ring {
  CopyBarrier filled[kMaxStages];
  CopyBarrier emptied[kMaxStages];
};

// Walks a block's work, and the ring with it.
struct Cursor {
  int32_t output;
  int32_t panel = 0;
  int32_t stage = 0;
  uint32_t parity = 0;  // of the turns around the ring

  // True at the end of a pass.
  __device__ bool Advance(const Product& product) {
    if (++stage == product.num_stages) {
      stage = 0;
      parity ^= 1U;
    }
    panel += product.stage_panels;
    if (panel < product.panels) return false;
    panel = 0;
    output += product.pass_outputs;
    return true;
  }
};

// By one thread. The first turn's weights do not wait for the previous kernel.
template <typename Element>
__device__ void FillRing(const Product& product, const CUtensorMap& weights, const CUtensorMap& input, Cursor first,
                         int32_t end_output, Ring& ring, char* stages) {
  const auto copy_weights = [&](const Cursor& at) {
    ring.filled[at.stage].ArriveWithTile(weights, at.output, at.panel, stages + at.stage * product.stage_bytes,
                                         product.pass_rows * product.stage_panels * kLineBytes, ReadOncePolicy());
  };
  PrefetchTileMap(input);

  Cursor ahead = first;
  for (; ahead.parity == 0 && ahead.output < end_output; ahead.Advance(product)) copy_weights(ahead);
  for (int i = 0; i < kStagesInL2 && ahead.output < end_output; ++i, ahead.Advance(product)) {
    PrefetchTileToL2(weights, ahead.output, ahead.panel, ReadOncePolicy());
  }
  WaitForPrevious();
  bool first_turn = true;
  for (Cursor at = first; at.output < end_output; at.Advance(product)) {
    first_turn = first_turn && at.parity == 0;
    if (!first_turn) {
      ring.emptied[at.stage].Wait(at.parity ^ 1U);
      copy_weights(at);
    }
    ring.filled[at.stage].ArriveWithTile(
        input, 0, at.panel * kInputPanels<Element>, stages + at.stage * product.stage_bytes + product.input_offset,
        product.tokens * product.stage_panels * kInputPanels<Element> * kLineBytes, OrdinaryPolicy());
  }
}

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

// Turns the sums of a pass into outputs. Warp w has tokens w and w + 8, and lane l outputs l and l + 32.
template <Ending kEnding, int kTokenTiles>
class Finisher {
 public:
  __device__ Finisher(const Product& product, int32_t end_output) : product_(product), end_output_(end_output) {}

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
      const auto total = [&](int row) { return WarpSums<kTokenTiles>::Total(product_, exchange, Token(tile), row); };
      float value = total(column - first);
      if constexpr (kEnding == Ending::kResidual) {
        value += residual_[tile][i];
        squares_[tile] += value * value;
        product_.norm.scaled[index] = ToBf16(value * ToFloat(per_output_[i]));
      } else {
        value *= scale_[tile];
      }
      if constexpr (kEnding == Ending::kGate) {
        value = Silu(value) * total(product_.pass_outputs + column - first) * scale_[tile];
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

  __device__ static int Token(int tile) { return tile * kWarps + Warp(); }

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
  Bf16 per_output_[kLaneOutputs] = {};
  float residual_[kTokenTiles][kLaneOutputs];
  float scale_[kTokenTiles];
  float squares_[kTokenTiles] = {};
};

template <typename Element, Ending kEnding, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 3)
    SmallBatchKernel(const __grid_constant__ Product product, const __grid_constant__ CUtensorMap weights,
                     const __grid_constant__ CUtensorMap input) {
  extern __shared__ __align__(kTileAlignment) char stages[];
  auto* exchange = reinterpret_cast<float*>(stages + product.num_stages * product.stage_bytes);
  auto& ring = *reinterpret_cast<Ring*>(exchange + kWarps * WarpSums<kTokenTiles>::kFloats);

  LetNextStart();
  if (threadIdx.x == kMultiplyingThreads) PrefetchTileMap(weights);
  if (threadIdx.x < product.num_stages) {
    ring.filled[threadIdx.x].Init(2);
    ring.emptied[threadIdx.x].Init(kWarps);
  }
  __syncthreads();
  Cursor at{static_cast<int32_t>(blockIdx.x * product.width / gridDim.x)};
  const auto end_output = static_cast<int32_t>((blockIdx.x + 1) * product.width / gridDim.x);
  if (Warp() == kWarps) {
    if (Lane() == 0) FillRing<Element>(product, weights, input, at, end_output, ring, stages);
    return;
  }
  Finisher<kEnding, kTokenTiles> finisher(product, end_output);
  finisher.LoadConstants(at.output);
  WarpSums<kTokenTiles> sums(product);
  const FactorTable factors(product.weights, RowsPerOutput(kEnding), at.output, product.factor_rows,
                            reinterpret_cast<uint32_t*>(&ring + 1));
  if constexpr (kIsFp8<Element>) factors.Fill<kWarps>();

  WaitForPrevious();

  finisher.LoadResidual(at.output);
  finisher.LoadNorm();

  while (at.output < end_output) {
    const int32_t first = at.output;
    if constexpr (kIsFp8<Element>) sums.FindFactors(product, factors, first, end_output);
    do {
      ring.filled[at.stage].Wait(at.parity);

      if constexpr (kIsFp8<Element>) {
        sums.AddFp8(product, stages + at.stage * product.stage_bytes, at.panel);
      } else {
        sums.Add(product, stages + at.stage * product.stage_bytes);
      }
      __syncwarp();
      if (Lane() == 0) ring.emptied[at.stage].Arrive();
    } while (!at.Advance(product));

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

// The next kernel's blocks take the places that this one's leave free, so only a full grid keeps them spread evenly.
int32_t NumBlocks() { return Min(Gpu().multiprocessors, kSquareSumParts); }

int32_t FactorBytes(const WeightMatrix& weights, int32_t rows_per_output) {
  if (!weights.is_fp8()) return 0;
  return FactorTable::Bytes(weights.scales, CeilDiv(weights.outputs / rows_per_output, NumBlocks()), rows_per_output);
}

template <typename Element>
Product Divide(const Operands& operands, int32_t rows_per_output, int32_t ring_bytes) {
  constexpr int32_t kStageLines = 160;
  constexpr int32_t kFewStages = 2;
  const auto even_parts = [](int32_t total, int32_t most) { return CeilDiv(total, CeilDiv(total, most)); };
  Product product{operands};
  product.width = operands.weights.outputs / rows_per_output;
  const int32_t block_outputs = CeilDiv(product.width, NumBlocks());
  const int32_t input_lines = operands.tokens * kInputPanels<Element>;  // for each panel
  product.panels = operands.weights.inputs / kPanelColumns<Element>;
  product.factor_rows = FactorTable::RowsPerPart(operands.weights.scales, block_outputs);
  product.pass_outputs = even_parts(block_outputs, kMaxPassRows / rows_per_output);
  product.pass_rows = product.pass_outputs * rows_per_output;
  product.row_tiles = product.pass_rows <= kTileRows ? 1 : product.pass_rows <= 2 * kTileRows ? 2 : 4;
  const auto set_stage = [&](int32_t panels) {
    product.stage_panels = panels;
    product.input_offset = RoundUp(panels * product.pass_rows * kLineBytes, kTileAlignment);
    product.stage_bytes = product.input_offset + RoundUp(panels * input_lines * kLineBytes, kTileAlignment);
    product.num_stages = Min(ring_bytes / product.stage_bytes, kMaxStages);
  };
  // Each stage costs a quarter of a microsecond, so a pass that fits the ring whole takes few.
  set_stage(Min(CeilDiv(product.panels, kFewStages), kMaxTilePanels / kInputPanels<Element>));
  if (product.pass_outputs < block_outputs || product.num_stages < kFewStages) {
    set_stage(even_parts(product.panels, kStageLines / (product.pass_rows + input_lines)));
  }
  return product;
}

template <typename Element, Ending kEnding>
void MultiplyAs(const Operands& operands, cudaStream_t stream) {
  const WeightMatrix& weights = operands.weights;
  SFI_CHECK(operands.tokens <= kSmallBatchTokens && HasSmallBatchProduct(weights));
  const bool narrow = operands.tokens <= 8;
  const int32_t sum_bytes = kWarps * (narrow ? WarpSums<1>::kFloats : WarpSums<2>::kFloats) * sizeof(float);
  const Product product = Divide<Element>(operands, RowsPerOutput(kEnding),
                                          kSharedBytes - sum_bytes - FactorBytes(weights, RowsPerOutput(kEnding)));

  Launch(narrow ? SmallBatchKernel<Element, kEnding, 1> : SmallBatchKernel<Element, kEnding, 2>,
         {dim3(NumBlocks()), kThreads, kSharedBytes + sizeof(Ring), Start::kEarly}, stream, product,
         MapTiles(static_cast<const Element*>(weights.data), product.width, weights.inputs,
                  {product.pass_outputs, RowsPerOutput(kEnding), product.stage_panels}),
         MapTiles(operands.input, operands.tokens, weights.inputs,
                  {operands.tokens, 1, product.stage_panels * kInputPanels<Element>}));
}

template <Ending kEnding>
void Multiply(const Operands& operands, cudaStream_t stream) {
  (operands.weights.is_fp8() ? MultiplyAs<Fp8, kEnding> : MultiplyAs<Bf16, kEnding>)(operands, stream);
}

}  // namespace

bool HasSmallBatchProduct(const WeightMatrix& weights) {
  return HasDeepPipelines(Gpu().code_architecture) &&
         weights.inputs % (weights.is_fp8() ? kPanelColumns<Fp8> : kPanelColumns<Bf16>) == 0 &&
         Max(FactorBytes(weights, 1), FactorBytes(weights, 2)) <= kMaxFactorBytes;
}

void ProjectNormed(const WeightMatrix& weights, const Bf16* bias, const DeferredNorm& input, int32_t tokens,
                   Bf16* output, cudaStream_t stream) {
  Multiply<Ending::kStore>({weights, input.scaled, bias, output, input, tokens}, stream);
}

void ProjectNormedToLogits(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, float* output,
                           cudaStream_t stream) {
  SFI_CHECK(!weights.is_fp8());
  MultiplyAs<Bf16, Ending::kLogits>({weights, input.scaled, nullptr, output, input, tokens}, stream);
}

void ProjectNormedAndGate(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, Bf16* output,
                          cudaStream_t stream) {
  Multiply<Ending::kGate>({weights, input.scaled, nullptr, output, input, tokens}, stream);
}

void ProjectIntoResidual(const WeightMatrix& weights, const Bf16* input, int32_t tokens, float* residual,
                         const Bf16* next_gain, const DeferredNorm& next, cudaStream_t stream) {
  Multiply<Ending::kResidual>({weights, input, next_gain, residual, next, tokens}, stream);
}

}  // namespace sfi::cuda
