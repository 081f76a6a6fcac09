#include <array>

#include "kernels/cuda/resident_matmul.cuh"
#include "kernels/cuda/small_batch_plan.cuh"

// The product of a small bf16 matrix with up to eight tokens. Its weights arrive while the previous kernel runs, so its
// time is the latency of what follows that: one load of the input, straight into registers, and about 200 instructions.
// The warps divide the columns, and each multiplies all of the block's rows.
namespace sfi::cuda::small_batch {
namespace {

constexpr int kResidentWarps = 8;  // and the most tokens, since each warp finishes one
constexpr int kResidentThreads = kResidentWarps * kWarpSize;
constexpr int kLaneColumns = sizeof(uint4) / sizeof(Bf16);
constexpr int kWarpColumns = 4 * kLaneColumns;                // see MultiplyAddVectors
constexpr int kRoundColumns = kResidentWarps * kWarpColumns;  // that the warps take at once
constexpr int kRoundBytes = kRoundColumns * sizeof(Bf16);
constexpr int kMostRounds = 12;
constexpr int kRowsOffset = kLineBytes;  // in shared memory, after the barrier

// A quarter of a warp loads from two rows at once, which the padding keeps in different banks.
constexpr int32_t RowStride(int32_t rounds) { return rounds * kRoundBytes + kLineBytes / 2; }

// A warp's sums for a row replace the first weights that it read of that row. They are rotated by the row, against
// bank conflicts.
__device__ uint32_t SumAddress(uint32_t row_address, uint32_t row, uint32_t warp, uint32_t token) {
  constexpr uint32_t kPlaces = kWarpColumns * sizeof(Bf16) / sizeof(float);
  return row_address + (warp * kPlaces + (token + row / 2) % kPlaces) * sizeof(float);
}

// By all threads. Rows are padded with zeros to whole rounds. Those of gated outputs are the gate's, then their
// partners.
template <int kRounds, int kParts>
__device__ void StartWeights(const Product& product, int32_t first, int32_t outputs, char* rows, CopyBarrier& filled) {
  const int32_t row_bytes = product.weights.inputs * sizeof(Bf16);
  if (threadIdx.x == 0) {
    filled.Init(1);
    filled.ArriveExpecting(kParts * outputs * row_bytes);
  }
  __syncthreads();
  const auto* weights = static_cast<const char*>(product.weights.data);
  for (int32_t output = UniformWarp(); output < outputs; output += kResidentWarps) {
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      char* row = rows + (part * outputs + output) * RowStride(kRounds);
      const int64_t source = (int64_t{part} * product.width + first + output) * row_bytes;
      if (IsElectedLane()) filled.CopyRun(weights + source, row, row_bytes, ReadOncePolicy());
      for (int32_t byte = row_bytes + Lane() * sizeof(uint4); byte < kRounds * kRoundBytes; byte += kRoundBytes)
        *reinterpret_cast<uint4*>(row + byte) = {};
    }
  }
  __syncthreads();
}

// Adds up this warp's columns for each of `num_rows` rows. The input's words go into the MMA as they were loaded, so
// rows 0 to 7 of its tile are the tokens at some columns, and rows 8 to 15 the same tokens at others. Each MMA's
// weights match one half, and the other is ignored. That costs less than moving registers.
template <int kRounds>
__device__ void MultiplyRows(uint32_t rows, int32_t num_rows, const uint4 (&input)[kRounds]) {
  constexpr int kTiles = kRounds > 4 ? 1 : 2;  // at a time, of eight rows
  constexpr int kChains = 2 / kTiles;          // like those, they hide the instruction's latency
  const uint32_t columns = rows + (Warp() * kWarpColumns + Lane() % 4 * kLaneColumns) * sizeof(Bf16);
#pragma unroll 1
  for (int first = 0; first < num_rows; first += 8 * kTiles) {
    float upper[kTiles][kChains][4] = {};
    float lower[kTiles][kChains][4] = {};
#pragma unroll
    for (int i = 0; i < kRounds * kTiles; ++i) {
      const int round = i / kTiles;
      const int tile = i % kTiles;
      const uint32_t row = Min(first + tile * 8 + Lane() / 4, num_rows - 1);
      const auto weights = LoadShared<uint4>(columns + row * RowStride(kRounds) + round * kRoundBytes);
      const uint4& in = input[round];
      MultiplyAddEight(upper[tile][round % kChains], in.x, in.y, weights.x);
      MultiplyAddEight(lower[tile][round % kChains], in.x, in.y, weights.y);
      MultiplyAddEight(upper[tile][round % kChains], in.z, in.w, weights.z);
      MultiplyAddEight(lower[tile][round % kChains], in.z, in.w, weights.w);
    }
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      float sum = upper[i / 2][0][i % 2] + lower[i / 2][0][2 + i % 2];
      if (kChains > 1) sum += upper[0][kChains - 1][i] + lower[0][kChains - 1][2 + i % 2];
      const int row = first + i / 2 * 8 + Lane() % 4 * 2 + i % 2;
      const uint32_t address = SumAddress(rows + row * RowStride(kRounds), row, Warp(), Lane() / 4);
      if (row < num_rows) StoreShared(address, sum);
    }
  }
}

// Turns the sums into outputs. Warp w has token w, and lane l the block's output l.
template <Ending kEnding>
class ResidentFinisher {
 public:
  __device__ ResidentFinisher(const Product& product, int32_t first, int32_t outputs)
      : product_(product),
        outputs_(outputs),
        token_(Kept(Min(Warp(), product.tokens - 1))),
        own_(Kept(Min(Lane(), outputs - 1))),
        index_(token_ * product.width + first + own_),
        per_output_(product.per_output != nullptr ? ToFloat(product.per_output[first + own_]) : 0) {}

  // Starts to load what the previous kernel wrote.
  __device__ void Load() {
    if constexpr (kEnding == Ending::kResidual) {
      residual_ = static_cast<const float*>(product_.output)[index_];
    } else {
      squares_ = SquareSumParts::Load(product_.norm, token_);
    }
  }

  __device__ void Finish(uint32_t rows, int32_t stride) const {
    const auto total = [&](uint32_t row) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kResidentWarps; ++warp) {
        sum += __uint_as_float(LoadShared<uint32_t>(SumAddress(rows + row * stride, row, warp, token_)));
      }
      return sum;
    };
    const bool is_real = Lane() < outputs_;
    float value = total(own_);
    if constexpr (kEnding == Ending::kResidual) {
      value += residual_;
      if (is_real) StoreOutput<kEnding>(product_, index_, value, per_output_);
      StoreSquareSum(product_, token_, is_real ? value * value : 0);
    } else {
      const float scale = squares_.Scale(product_);
      value *= scale;
      if constexpr (kEnding == Ending::kGate) value = Silu(value) * total(outputs_ + own_) * scale;
      if (is_real) StoreOutput<kEnding>(product_, index_, value, per_output_);
    }
  }

 private:
  const Product& product_;
  int32_t outputs_;
  uint32_t token_;  // spare warps and lanes repeat the last real one
  uint32_t own_;
  int32_t index_;
  float per_output_;
  float residual_;
  SquareSumParts squares_;
};

// Two blocks of few rounds leave room for any block of the Selector. More rounds would spill under that limit.
template <Ending kEnding, int kRounds>
__global__ void __maxnreg__(kRounds > 4 ? 96 : 72) ResidentKernel(const __grid_constant__ Product product) {
  extern __shared__ __align__(kTileAlignment) char shared[];
  auto& filled = *reinterpret_cast<CopyBarrier*>(shared);
  LetNextStart();
  const int32_t first = blockIdx.x * product.pass_outputs;
  const int32_t outputs = Min(product.pass_outputs, product.width - first);
  if (outputs <= 0) {
    WaitForPrevious();
    if constexpr (kEnding == Ending::kResidual) StoreSquareSum(product, Warp(), 0);
    return;
  }
  StartWeights<kRounds, RowsPerOutput(kEnding)>(product, first, outputs, shared + kRowsOffset, filled);
  ResidentFinisher<kEnding> finisher(product, first, outputs);
  const uint32_t rows = Kept(SharedAddress(shared + kRowsOffset));
  const int32_t column = Warp() * kWarpColumns + Lane() % 4 * kLaneColumns;
  const Bf16* source = product.input + Lane() / 4 * product.weights.inputs + column;
  const int32_t columns_left = Lane() / 4 < product.tokens ? product.weights.inputs - column : 0;
  uint4 input[kRounds] = {};

  WaitForPrevious();

#pragma unroll
  for (int round = 0; round < kRounds; ++round) {
    if (round * kRoundColumns < columns_left)
      input[round] = *reinterpret_cast<const uint4*>(source + round * kRoundColumns);
  }
  finisher.Load();
  filled.Wait(0);
  MultiplyRows<kRounds>(rows, RowsPerOutput(kEnding) * outputs, input);
  __syncthreads();
  if (Warp() < product.tokens) finisher.Finish(rows, RowStride(kRounds));
}

int32_t Rounds(const WeightMatrix& weights) { return RoundUp(CeilDiv(weights.inputs, kRoundColumns), 4); }

int32_t BlockOutputs(Ending ending, const WeightMatrix& weights) {
  return CeilDiv(weights.outputs / RowsPerOutput(ending), NumBlocks());
}

// It takes as much shared memory as any product, so that the blocks spread evenly: see between_products.cuh.
template <Ending kEnding>
void LaunchResident(const Operands& operands, cudaStream_t stream) {
  Product product{operands};
  product.width = operands.weights.outputs / RowsPerOutput(kEnding);
  product.pass_outputs = BlockOutputs(kEnding, operands.weights);
  const std::array kernels{ResidentKernel<kEnding, 4>, ResidentKernel<kEnding, 8>,
                           ResidentKernel<kEnding, kMostRounds>};
  Launch(kernels.at(Rounds(operands.weights) / 4 - 1),
         {dim3(NumBlocks()), kResidentThreads, kSharedBytes, Start::kEarly}, stream, product);
}

}  // namespace

bool SuitsResidentProduct(Ending ending, const Operands& operands) {
  const WeightMatrix& weights = operands.weights;
  const int32_t outputs = BlockOutputs(ending, weights);
  const int32_t rows = outputs * RowsPerOutput(ending);
  return !weights.is_quantized() && operands.tokens <= kResidentWarps && Rounds(weights) <= kMostRounds &&
         outputs <= kWarpSize && kRowsOffset + rows * RowStride(Rounds(weights)) <= kSharedBytes;
}

void MultiplyResident(Ending ending, const Operands& operands, cudaStream_t stream) {
  switch (ending) {
    case Ending::kStore:
      return LaunchResident<Ending::kStore>(operands, stream);
    case Ending::kLogits:
      return LaunchResident<Ending::kLogits>(operands, stream);
    case Ending::kGate:
      return LaunchResident<Ending::kGate>(operands, stream);
    case Ending::kResidual:
      return LaunchResident<Ending::kResidual>(operands, stream);
  }
}

}  // namespace sfi::cuda::small_batch
