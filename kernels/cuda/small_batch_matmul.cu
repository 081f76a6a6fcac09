#include "kernels/common/host_device.h"
#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/small_batch_matmul.h"

// A block takes tiles of 16 weight rows, one after another. Its warps share a tile's columns in slices of 64, and each
// streams its slices through a ring in shared memory that is its own, so the block meets only at the end of a tile.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kTileRows = 16;
constexpr int kSliceColumns = 64;
constexpr int kSliceBytes = kTileRows * kSliceColumns * sizeof(Bf16);
constexpr int kInputsAhead = 3;  // slices whose inputs wait in registers

constexpr int RingSlices(int32_t architecture) { return HasDeepPipelines(architecture) ? 6 : 3; }

enum class Ending : uint8_t { kStore, kLogits, kGate, kResidual };

struct Product {
  WeightMatrix weights;
  const Bf16* input;
  const Bf16* per_output;  // the bias or the next gain
  void* output;
  DeferredNorm norm;  // read, or with kResidual written
  int32_t tokens;
  int32_t num_tiles;
  int32_t tiles_per_block;
};

// Walks a warp's slices in order.
struct Cursor {
  int32_t tile;
  int32_t column;

  __device__ bool Advance(int32_t padded_inputs) {
    column += kWarps * kSliceColumns;
    if (column < padded_inputs) return false;
    column -= padded_inputs;
    ++tile;
    return true;
  }
};

// A gated tile holds eight gate rows and their eight partners.
template <Ending kEnding>
__device__ int32_t WeightRow(const Product& product, int32_t tile, int32_t row) {
  if constexpr (kEnding == Ending::kGate) return tile * 8 + row % 8 + row / 8 * (product.weights.outputs / 2);
  return tile * kTileRows + row;
}

// Odd rows swap the halves of their 128 bytes, which keeps both the copies and the reads free of bank conflicts.
__device__ int SliceOffset(int row, int vector) { return row * 128 + (vector ^ (row % 2 * 4)) * 16; }

template <Ending kEnding>
__device__ void CopySlice(const Product& product, Cursor at, int32_t end_tile, uint32_t target, uint64_t policy) {
  if (at.tile < end_tile) {
    const int32_t column = at.column + Lane() % 8 * 8;
#pragma unroll
    for (int first_row = 0; first_row < kTileRows; first_row += 4) {
      const int row = first_row + Lane() / 8;
      const int32_t weight_row = WeightRow<kEnding>(product, at.tile, row);
      const bool inside = weight_row < product.weights.outputs && column < product.weights.inputs;
      const int64_t offset = inside ? int64_t{weight_row} * product.weights.inputs + column : 0;
      CopyAsync(target + SliceOffset(row, Lane() % 8), product.weights.data + offset, inside, policy);
    }
  }
  CommitCopies();
}

template <int kTokenTiles>
__device__ void LoadInputs(const Product& product, int32_t first_column, uint4 (&inputs)[kTokenTiles][2]) {
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int32_t token = tile * 8 + Lane() / 4;
      const int32_t column = first_column + half * 32 + Lane() % 4 * 8;
      inputs[tile][half] =
          token < product.tokens && column < product.weights.inputs
              ? *reinterpret_cast<const uint4*>(product.input + token * product.weights.inputs + column)
              : uint4{};
    }
  }
}

// Turns the sums of one tile into outputs. Thread i has token i / 16 and row i % 16.
template <Ending kEnding>
class Finisher {
 public:
  __device__ explicit Finisher(const Product& product)
      : product_(product), token_(threadIdx.x / kTileRows), row_(threadIdx.x % kTileRows) {}

  // The three steps before Finish start its loads early.
  __device__ void LoadConstant(int32_t tile) {
    if constexpr (kEnding == Ending::kStore || kEnding == Ending::kResidual) {
      if (product_.per_output != nullptr && Writes(tile)) per_output_ = product_.per_output[Column(tile)];
    }
  }
  __device__ void LoadResidual(int32_t tile) {
    if constexpr (kEnding == Ending::kResidual) {
      if (Writes(tile)) residual_ = static_cast<const float*>(product_.output)[Index(tile)];
    }
  }
  __device__ void LoadNorm() {
    if constexpr (kEnding != Ending::kResidual) {
      const auto* parts = reinterpret_cast<const float4*>(product_.norm.square_sums + token_ * kSquareSumParts);
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kSquareSumParts / 4 / kTileRows; ++i) {
        const float4 part = token_ < product_.tokens ? parts[i * kTileRows + row_] : float4{};
        sum += (part.x + part.y) + (part.z + part.w);
      }
      scale_ = rsqrtf(WarpReduce<kTileRows>(sum, Add{}) / product_.weights.inputs + product_.norm.epsilon);
    }
  }

  __device__ void Finish(int32_t tile, float sum) {
    float value = sum * scale_;
    if constexpr (kEnding == Ending::kGate) {
      value = Silu(value) * __shfl_down_sync(kAllLanes, value, 8);
    }
    if (!Writes(tile)) return;
    if constexpr (kEnding == Ending::kResidual) {
      value += residual_;
      squares_ += value * value;
      product_.norm.scaled[Index(tile)] = ToBf16(value * ToFloat(per_output_));
    }
    if constexpr (kEnding == Ending::kResidual || kEnding == Ending::kLogits) {
      static_cast<float*>(product_.output)[Index(tile)] = value;
    } else {
      static_cast<Bf16*>(product_.output)[Index(tile)] = ToBf16(value + ToFloat(per_output_));
    }
  }

  __device__ void FinishBlock() const {
    if constexpr (kEnding == Ending::kResidual) {
      const float squares = WarpReduce<kTileRows>(squares_, Add{});
      if (row_ == 0 && token_ < product_.tokens) {
        product_.norm.square_sums[token_ * kSquareSumParts + blockIdx.x] = squares;
      }
    }
  }

 private:
  static constexpr int kTileOutputs = kEnding == Ending::kGate ? kTileRows / 2 : kTileRows;

  __device__ int32_t Width() const { return product_.weights.outputs / (kTileRows / kTileOutputs); }
  __device__ int32_t Column(int32_t tile) const { return tile * kTileOutputs + row_; }
  __device__ int32_t Index(int32_t tile) const { return token_ * Width() + Column(tile); }
  __device__ bool Writes(int32_t tile) const {
    return token_ < product_.tokens && row_ < kTileOutputs && Column(tile) < Width();
  }

  const Product& product_;
  int32_t token_;
  int32_t row_;
  Bf16 per_output_ = 0;
  float residual_ = 0;
  float scale_ = 1;
  float squares_ = 0;
};

// Adds up the warps' sums, which it clears, and gives thread i that of token i / 16 and row i % 16.
template <int kTokenTiles>
__device__ float AddOverWarps(float (&sums)[kTokenTiles][4], float* exchange) {
  constexpr int kValues = kTokenTiles * 8 * kTileRows;
#pragma unroll
  for (int tile = 0; tile < kTokenTiles; ++tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int token = tile * 8 + Lane() % 4 * 2 + i % 2;
      exchange[Warp() * kValues + token * kTileRows + i / 2 * 8 + Lane() / 4] = sums[tile][i];
      sums[tile][i] = 0;
    }
  }
  __syncthreads();
  float sum = 0;
  if (threadIdx.x < kValues) {
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) sum += exchange[warp * kValues + threadIdx.x];
  }
  return sum;
}

constexpr int ExchangeFloats(int token_tiles) { return kWarps * token_tiles * 8 * kTileRows; }

template <Ending kEnding, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, 2) SmallBatchKernel(const __grid_constant__ Product product) {
  constexpr int kRing = RingSlices(kCompiledArchitecture);
  static_assert(kRing % kInputsAhead == 0);
  extern __shared__ __align__(128) char shared[];
  char* ring = shared + Warp() * kRing * kSliceBytes;
  // Two buffers, so that one barrier a tile is enough.
  auto* exchange = reinterpret_cast<float*>(shared + kWarps * kRing * kSliceBytes);

  LetNextStart();
  const int32_t padded_inputs = RoundUp(product.weights.inputs, kWarps * kSliceColumns);
  Cursor consumed{static_cast<int32_t>(blockIdx.x) * product.tiles_per_block, Warp() * kSliceColumns};
  const int32_t end_tile = Min(consumed.tile + product.tiles_per_block, product.num_tiles);
  const uint64_t policy = ReadOncePolicy();
  Cursor copied = consumed;
#pragma unroll
  for (int stage = 0; stage < kRing; ++stage) {
    CopySlice<kEnding>(product, copied, end_tile, SharedAddress(ring + stage * kSliceBytes), policy);
    copied.Advance(padded_inputs);
  }
  Finisher<kEnding> finisher(product);
  finisher.LoadConstant(consumed.tile);

  WaitForPrevious();
  uint4 inputs[kInputsAhead][kTokenTiles][2];
  Cursor loaded = consumed;
#pragma unroll
  for (auto& slice_inputs : inputs) {
    LoadInputs(product, loaded.column, slice_inputs);
    loaded.Advance(padded_inputs);
  }
  finisher.LoadResidual(consumed.tile);
  finisher.LoadNorm();

  float sums[kTokenTiles][4] = {};
  while (true) {
#pragma unroll
    for (int stage = 0; stage < kRing; ++stage) {
      char* slice = ring + stage * kSliceBytes;
      auto& slice_inputs = inputs[stage % kInputsAhead];
      WaitForWarpCopies<kRing - 1>();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 upper = *reinterpret_cast<const uint4*>(slice + SliceOffset(Lane() / 4, half * 4 + Lane() % 4));
        const uint4 lower = *reinterpret_cast<const uint4*>(slice + SliceOffset(Lane() / 4 + 8, half * 4 + Lane() % 4));
#pragma unroll
        for (int tile = 0; tile < kTokenTiles; ++tile) {
          MultiplyAddVectors(sums[tile], upper, lower, slice_inputs[tile][half]);
        }
      }
      __syncwarp();
      CopySlice<kEnding>(product, copied, end_tile, SharedAddress(slice), policy);
      copied.Advance(padded_inputs);
      if (loaded.tile < end_tile) LoadInputs(product, loaded.column, slice_inputs);
      loaded.Advance(padded_inputs);

      if (!consumed.Advance(padded_inputs)) continue;
      finisher.Finish(consumed.tile - 1,
                      AddOverWarps(sums, exchange + consumed.tile % 2 * ExchangeFloats(kTokenTiles)));
      if (consumed.tile == end_tile) return finisher.FinishBlock();
      finisher.LoadConstant(consumed.tile);
      finisher.LoadResidual(consumed.tile);
    }
  }
}

template <Ending kEnding>
void Multiply(Product product, cudaStream_t stream) {
  SFI_CHECK(product.tokens <= kSmallBatchTokens && product.weights.inputs % 8 == 0);
  product.num_tiles = CeilDiv(product.weights.outputs, kTileRows);
  // One block a multiprocessor leaves room for the next kernel's. A few more are better than many idle ones.
  const int32_t multiprocessors = Min(Gpu().multiprocessors, kSquareSumParts);
  const bool few_tiles = product.num_tiles <= Min(multiprocessors * 3 / 2, kSquareSumParts);
  product.tiles_per_block = few_tiles ? 1 : CeilDiv(product.num_tiles, multiprocessors);
  const int token_tiles = CeilDiv(product.tokens, 8);
  const size_t shared_bytes =
      kWarps * RingSlices(Gpu().code_architecture) * kSliceBytes + 2 * ExchangeFloats(token_tiles) * sizeof(float);
  Launch(token_tiles == 1 ? SmallBatchKernel<kEnding, 1> : SmallBatchKernel<kEnding, 2>,
         {dim3(CeilDiv(product.num_tiles, product.tiles_per_block)), kThreads, shared_bytes, Start::kEarly}, stream,
         product);
}

}  // namespace

void ProjectNormed(const WeightMatrix& weights, const Bf16* bias, const DeferredNorm& input, int32_t tokens,
                   Bf16* output, cudaStream_t stream) {
  Multiply<Ending::kStore>({weights, input.scaled, bias, output, input, tokens}, stream);
}

void ProjectNormedToLogits(const WeightMatrix& weights, const DeferredNorm& input, int32_t tokens, float* output,
                           cudaStream_t stream) {
  Multiply<Ending::kLogits>({weights, input.scaled, nullptr, output, input, tokens}, stream);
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
