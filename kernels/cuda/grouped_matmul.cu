#include <type_traits>

#include "kernels/common/activation.h"
#include "kernels/common/fp8.h"
#include "kernels/cuda/fp8_weights.cuh"
#include "kernels/cuda/grouped_matmul.h"
#include "kernels/cuda/hopper_grouped_matmul.h"
#include "kernels/cuda/int4_weights.cuh"

// A block multiplies some rows of one matrix with one tile of tokens. Both stream through a ring in shared memory, some
// columns to a stage. Each warp has its own weight rows and all the tokens, so no sums cross warps.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kStepColumns = 32;        // of one MultiplyAddVectors
constexpr int kRingBudget = 96 * 1024;  // every supported GPU has it, and Hopper has it twice

// kRows lines of a stage. Their 16-byte vectors are permuted, so that a warp's load of one step has no bank conflict.
template <typename Element, int kRows, int kColumns>
struct Lines {
  static constexpr int kLineBytes = kColumns * kElementBits<Element> / 8;
  static constexpr int kBytes = kRows * kLineBytes;
  static constexpr int kVectors = kLineBytes / 16;
  static constexpr int kRowsAtOnce = kThreads / kVectors;
  static constexpr int kCopies = kRows / kRowsAtOnce;  // of each thread
  static_assert(kRows % kRowsAtOnce == 0);

  __device__ static int Offset(int row, int column) {
    constexpr int kStepBytes = kStepColumns * kElementBits<Element> / 8;
    constexpr int kSpan = Min(kLineBytes, 128);
    const int twist = row / (128 / kSpan) % (kSpan / kStepBytes) * kStepBytes;
    return row * kLineBytes + (column / 8 * kElementBits<Element> ^ twist);
  }
  __device__ static int CopiedRow(int copy) { return copy * kRowsAtOnce + static_cast<int>(threadIdx.x) / kVectors; }

  // `rows` says where this thread's lines lie in the matrix. A negative one is left alone, and zeros follow a row's
  // end.
  __device__ static void Copy(const Element* matrix, const int32_t (&rows)[kCopies], int32_t columns, int32_t first,
                              char* target) {
    const int column = static_cast<int>(threadIdx.x) % kVectors * (kColumns / kVectors);
    const bool exists = first + column < columns;
    constexpr int kPerElement = kIsInt4<Element> ? kInt4WordColumns : 1;
    const int32_t stride = RowElements<Element>(columns);
#pragma unroll
    for (int copy = 0; copy < kCopies; ++copy) {
      if (rows[copy] < 0) continue;
      CopyAsync(SharedAddress(target + Offset(CopiedRow(copy), column)),
                matrix + int64_t{rows[copy]} * stride + (exists ? (first + column) / kPerElement : 0), exists);
    }
  }
};

template <typename Element, TileSize kSize>
struct Shape {
  static constexpr int kTokens = static_cast<int>(kSize);
  static constexpr int kRowTiles = kSize == TileSize::kLarge ? 2 : 1;  // of 16 rows, for each warp
  static constexpr int kRows = kWarps * kRowTiles * 16;
  static constexpr int kColumns = kSize == TileSize::kLarge ? 64 : 128;
  using Weights = Lines<Element, kRows, kColumns>;
  using Inputs = Lines<Bf16, kTokens, kColumns>;
  static constexpr int kStageBytes = Weights::kBytes + Inputs::kBytes;
  // A block of small tiles is short-lived, so four to a multiprocessor hide more latency than a deeper ring.
  static constexpr int kBlocks = kSize == TileSize::kSmall && !std::is_same_v<Element, Bf16> ? 4 : 2;
  static constexpr int kStages = 2 * kRingBudget / kBlocks / kStageBytes;
};

// Which rows of the matrices a block's lines hold. With a gate, the lower 8 lines of each 16 are the partners of the
// upper 8, so one lane gets both sums of an output.
struct RowMap {
  int32_t first_row;  // of the group's matrix
  int32_t first_output;
  int32_t width;  // outputs of a token
  bool gated;
  bool interleaved;

  __device__ int32_t Output(int line) const { return first_output + (gated ? line / 16 * 8 + line % 8 : line); }
  // Lines past the end repeat the last output.
  __device__ int32_t Row(int line) const {
    const int32_t output = Min(Output(line), width - 1);
    const int32_t is_partner = gated && line % 16 >= 8;
    return first_row + (interleaved ? 2 * output + is_partner : output + is_partner * width);
  }
};

template <typename Element, TileSize kSize>
class WarpSums {
 public:
  using Sizes = Shape<Element, kSize>;
  static constexpr bool kScaled = std::is_same_v<Element, Fp8>;

  __device__ WarpSums(const GroupedProduct& product, const RowMap& map, const TokenTile& tile)
      : product_(product), map_(map), tile_(tile) {
    if constexpr (kIsInt4<Element>) {
      // No other row shares these, so each would otherwise come from the GPU's memory when it is needed.
      const GroupGrid& groups = product.weights.groups;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        for (int32_t group = Lane() % 4 * 8; group < groups.across; group += 32) {
          PrefetchToL2(groups.OfRow(map.Row(Line(i))) + group);
        }
      }
    }
  }

  // Starts these loads before the wait for the stage.
  __device__ void LoadScales(int32_t first_column) {
    if constexpr (kScaled) {
      const WeightMatrix& weights = product_.weights;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const float* of_row = weights.scales.OfRow(map_.Row(Line(i)));
#pragma unroll
        for (int step = 0; step < kSteps; ++step) {
          scales_[i][step] =
              of_row[Min(first_column + Column(step), weights.inputs - 1) >> weights.scales.column_shift];
        }
      }
    } else if constexpr (kIsInt4<Element>) {
      const GroupGrid& groups = product_.weights.groups;
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const Int4Group* of_row = groups.OfRow(map_.Row(Line(i)));
#pragma unroll
        for (int step = 0; step < kSteps; ++step)
          scales_[i][step] = of_row[(first_column + Column(step)) >> groups.column_shift];
      }
    }
  }

  __device__ void Add(const char* stage) {
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      uint4 weights[kLines];
#pragma unroll
      for (int i = 0; i < kLines; ++i) {
        const char* source = stage + Sizes::Weights::Offset(Line(i), Column(step));
        if constexpr (kScaled) {
          weights[i] = WidenWeights(*reinterpret_cast<const uint2*>(source), WideningFactor(scales_[i][step]));
        } else if constexpr (std::is_same_v<Element, Mxfp4>) {
          weights[i] = WidenMxfp4(*reinterpret_cast<const uint32_t*>(source), scales_[i][step]);
        } else if constexpr (kIsInt4<Element>) {
          weights[i] = WidenInt4(*reinterpret_cast<const uint32_t*>(source), scales_[i][step]);
        } else {
          weights[i] = *reinterpret_cast<const uint4*>(source);
        }
      }
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        if (eight % 4 == 0 && eight * 8 >= tile_.count) break;  // only now and then, so that loads can run ahead
        const uint4 input = *reinterpret_cast<const uint4*>(
            stage + Sizes::Weights::kBytes + Sizes::Inputs::Offset(eight * 8 + Lane() / 4, Column(step)));
#pragma unroll
        for (int i = 0; i < kLines; i += 2) MultiplyAddVectors(sums_[i / 2][eight], weights[i], weights[i + 1], input);
      }
    }
  }

  __device__ void Store() const {
    float biases[kLines];
#pragma unroll
    for (int i = 0; i < kLines; ++i)
      biases[i] = product_.biases != nullptr ? ToFloat(product_.biases[map_.Row(Line(i))]) : 0;
#pragma unroll
    for (int pair = 0; pair < 2 * kEights; ++pair) {
      const int token = pair / 2 * 8 + Lane() % 4 * 2 + pair % 2;
      if (token >= tile_.count) continue;
      const int32_t row = tile_.first + token;
      const float scale = product_.input_scales != nullptr ? product_.input_scales[InputRow(product_, row)] : 1.0F;
#pragma unroll
      for (int i = 0; i < kLines; i += 2) {
        const float upper = sums_[i / 2][pair / 2][pair % 2] * scale + biases[i];
        const float lower = sums_[i / 2][pair / 2][2 + pair % 2] * scale + biases[i + 1];
        Put(row, map_.Output(Line(i)), map_.gated ? Gate(upper, lower) : upper);
        if (!map_.gated) Put(row, map_.Output(Line(i + 1)), lower);
      }
    }
  }

  __device__ static int32_t InputRow(const GroupedProduct& product, int32_t row) {
    return product.input_rows != nullptr ? product.input_rows[row] : row;
  }

 private:
  static constexpr int kLines = 2 * Sizes::kRowTiles;  // of a lane
  static constexpr int kSteps = Sizes::kColumns / kStepColumns;
  static constexpr int kEights = Sizes::kTokens / 8;

  __device__ static int Line(int i) { return (Warp() * kLines + i) * 8 + Lane() / 4; }
  __device__ static int Column(int step) { return step * kStepColumns + Lane() % 4 * 8; }

  __device__ float Gate(float gate, float up) const {
    if (map_.interleaved) return ClampedGate(gate, up);
    return (product_.ending == GroupedEnding::kGeluGate ? Gelu(gate) : Silu(gate)) * up;
  }

  __device__ void Put(int32_t row, int32_t output, float value) const {
    if (output >= map_.width) return;
    const int64_t index = int64_t{row} * map_.width + output;
    if (product_.ending == GroupedEnding::kAdd) {
      static_cast<float*>(product_.output)[index] += value;
    } else {
      static_cast<Bf16*>(product_.output)[index] = ToBf16(value);
    }
  }

  const GroupedProduct& product_;
  RowMap map_;
  TokenTile tile_;
  std::conditional_t<kIsInt4<Element>, Int4Group, float> scales_[kLines][kSteps];
  float sums_[Sizes::kRowTiles][kEights][4] = {};
};

// Neighbouring blocks have the same tokens, and a group's tiles follow each other, so its matrix stays in L2.
template <typename Element, TileSize kSize>
__global__ void __launch_bounds__(kThreads, Shape<Element, kSize>::kBlocks)
    GroupedKernel(const __grid_constant__ GroupedProduct product, TileList list, TokenTile only, int32_t row_blocks) {
  using Sizes = Shape<Element, kSize>;
  using Weights = Sizes::Weights;
  using Inputs = Sizes::Inputs;
  using Sums = WarpSums<Element, kSize>;
  extern __shared__ __align__(128) char ring[];
  WaitForPrevious();
  LetNextStart();  // see GroupedProduct::follows_product
  const auto index = static_cast<int32_t>(blockIdx.x) / row_blocks;
  const TokenTile tile = list.tiles != nullptr ? list.tiles[index] : only;
  if (list.tiles != nullptr && index >= *list.count) return;

  const WeightMatrix& weights = product.weights;
  const bool interleaved = product.ending == GroupedEnding::kClampedGate;
  const bool gated =
      interleaved || product.ending == GroupedEnding::kGate || product.ending == GroupedEnding::kGeluGate;
  const int parts = gated ? 2 : 1;
  const RowMap map{tile.group * weights.outputs, static_cast<int32_t>(blockIdx.x) % row_blocks * (Sizes::kRows / parts),
                   weights.outputs / parts, gated, interleaved};
  int32_t weight_rows[Weights::kCopies];
  int32_t input_rows[Inputs::kCopies];
#pragma unroll
  for (int i = 0; i < Weights::kCopies; ++i) weight_rows[i] = map.Row(Weights::CopiedRow(i));
#pragma unroll
  for (int i = 0; i < Inputs::kCopies; ++i) {
    const int token = Inputs::CopiedRow(i);
    input_rows[i] = token < tile.count ? Sums::InputRow(product, tile.first + token) : -1;
  }
  const auto stage_of = [&](int32_t turn) { return ring + turn % Sizes::kStages * Sizes::kStageBytes; };
  const auto start_copy = [&](int32_t turn) {
    if (const int32_t first = turn * Sizes::kColumns; first < weights.inputs) {
      Weights::Copy(static_cast<const Element*>(weights.data), weight_rows, weights.inputs, first, stage_of(turn));
      Inputs::Copy(product.input, input_rows, weights.inputs, first, stage_of(turn) + Weights::kBytes);
    }
    CommitCopies();
  };

#pragma unroll 1
  for (int32_t turn = 0; turn < Sizes::kStages - 1; ++turn) start_copy(turn);
  Sums sums(product, map, tile);
#pragma unroll 1
  for (int32_t turn = 0; turn * Sizes::kColumns < weights.inputs; ++turn) {
    sums.LoadScales(turn * Sizes::kColumns);
    WaitForWarpCopies<Sizes::kStages - 2>();
    __syncthreads();  // also frees the stage of the turn before
    start_copy(turn + Sizes::kStages - 1);
    sums.Add(stage_of(turn));
  }
  sums.Store();
}

template <typename Element, TileSize kSize>
void LaunchShaped(const GroupedProduct& product, const TileList& list, TokenTile only, cudaStream_t stream) {
  using Sizes = Shape<Element, kSize>;
  const int32_t row_blocks = CeilDiv(product.weights.outputs, Sizes::kRows);
  Launch(GroupedKernel<Element, kSize>,
         {dim3(row_blocks * list.capacity), kThreads, Sizes::kStages * Sizes::kStageBytes, Start::kEarly}, stream,
         product, list, only, row_blocks);
}

using Launcher = void (*)(const GroupedProduct&, const TileList&, TokenTile, cudaStream_t);

template <typename Element>
Launcher LauncherFor(TileSize size) {
  return size == TileSize::kSmall    ? LaunchShaped<Element, TileSize::kSmall>
         : size == TileSize::kMedium ? LaunchShaped<Element, TileSize::kMedium>
                                     : LaunchShaped<Element, TileSize::kLarge>;
}

void Multiply(const GroupedProduct& product, const TileList& list, TokenTile only, cudaStream_t stream) {
  const WeightMatrix& weights = product.weights;
  const auto launcher_for = weights.groups.is_mxfp4 ? LauncherFor<Mxfp4>
                            : weights.is_int4()     ? LauncherFor<Int4>
                            : weights.is_fp8()      ? LauncherFor<Fp8>
                                                    : LauncherFor<Bf16>;
  launcher_for(list.size)(product, list, only, stream);
}

}  // namespace

void MultiplyGroups(const GroupedProduct& product, const TileList& tiles, cudaStream_t stream) {
  if (HasHopperGroupedProduct(product)) return MultiplyGroupsOnHopper(product, tiles, stream);
  Multiply(product, tiles, {}, stream);
}

void MultiplyOneGroup(const GroupedProduct& product, int32_t tokens, cudaStream_t stream) {
  SFI_CHECK(tokens <= static_cast<int32_t>(TileSize::kMedium));
  const TileSize size = tokens <= static_cast<int32_t>(TileSize::kSmall) ? TileSize::kSmall : TileSize::kMedium;
  Multiply(product, {.capacity = 1, .size = size}, {0, 0, tokens}, stream);
}

}  // namespace sfi::cuda
