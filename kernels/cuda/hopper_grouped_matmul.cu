#include "kernels/common/activation.h"
#include "kernels/common/fp8.h"
#include "kernels/cuda/hopper_grouped_matmul.h"
#include "kernels/cuda/medium_batch_matmul.cuh"
#include "kernels/cuda/warp_tile.cuh"
#include "kernels/cuda/widening_tile.cuh"

// An item of work is some rows of one matrix with one tile of tokens. A block's last warps stream its items through a
// ring, and each of its warpgroups multiplies 64 of the rows with all the tokens.
namespace sfi::cuda {
namespace {

template <int kWarpgroupCount, int kFillingWarps, int kMostTokens, int kBlocksAtOnce>
struct BlockShape {
  static constexpr int kWarpgroups = kWarpgroupCount;
  static constexpr int kRows = kWarpgroups * kTileLines;
  static constexpr int kFillers = kFillingWarps * kWarpSize;
  static constexpr int kThreads = kWarpgroups * kWarpgroupThreads + kFillers;
  static constexpr int kTokens = kMostTokens;
  static constexpr int kBlocks = kBlocksAtOnce;  // on a multiprocessor
  static constexpr bool kStreams = kTokens == static_cast<int>(TileSize::kSmall);
  static constexpr int kRingBytes = (228 / kBlocks - 2) * 1024;
};
// Small tiles are bound by memory, and small blocks hide each other's pauses. A stage costs the filling warp the same
// at any size, so 4-bit weights need more rows.
template <typename Element>
using Streaming = BlockShape<kIsInt4<Element> ? 2 : 1, 1, static_cast<int>(TileSize::kSmall), kIsInt4<Element> ? 3 : 4>;
// Large ones need many rows, or L2 could not supply their tokens.
using Multiplying = BlockShape<4, 4, static_cast<int>(TileSize::kLarge), 1>;

struct Plan : GroupedProduct {
  TileList list;
  LineRing ring;
  int32_t parts;       // two with a gate: an item has some gate rows, and then their partners
  int32_t width;       // outputs of a token
  int32_t tile_items;  // neighbours, so that the tokens stay in L2, as a group's matrix does from tile to tile
};

struct Item {
  TokenTile tile;
  int32_t first_output;
};

// Calls use(item) for each of the block's.
template <typename Shape, typename Use>
__device__ __forceinline__ void ForEachItem(const Plan& plan, Use use) {
  const int32_t num_items = __ldcg(plan.list.count) * plan.tile_items;
  const auto load = [&plan](uint32_t index) -> Item {
    const uint32_t listed = index / plan.tile_items;
    const TokenTile* tile = plan.list.tiles + Min<int32_t>(listed, plan.list.capacity - 1);
    const int32_t part_rows = plan.parts == 2 ? Shape::kRows / 2 : Shape::kRows;
    return {{__ldcg(&tile->group), __ldcg(&tile->first), __ldcg(&tile->count)},
            static_cast<int32_t>(index - listed * plan.tile_items) * part_rows};
  };
  Item next = load(blockIdx.x);
  for (auto index = static_cast<int32_t>(blockIdx.x); index < num_items; index += gridDim.x) {
    const Item item = next;
    if constexpr (Shape::kStreams) next = load(index + gridDim.x);  // the other shape has no registers for it
    use(item);
    if constexpr (!Shape::kStreams) next = load(index + gridDim.x);
  }
}

__device__ int32_t InputRow(const Plan& plan, int32_t row) {
  return plan.input_rows != nullptr ? __ldcg(plan.input_rows + row) : row;
}

// One thread's part in copying an item to the ring.
template <typename Element, typename Shape>
class Filler {
 public:
  __device__ Filler(const Plan& plan, const CUtensorMap& weights, const Item& item)
      : plan_(plan), weights_(weights), item_(item) {
    const int32_t part_rows = plan.parts == 2 ? Shape::kRows / 2 : Shape::kRows;
    column_ = Kept(Index() % kLineVectors * 8);
    input_offset_ =
        Kept(Index() % kLineVectors / 8 * plan.ring.panel_bytes + TileOffset(Index() / kLineVectors, Index() % 8));
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int token = i * kTokensAtOnce + Index() / kLineVectors;
      input_rows_[i] = token < item.tile.count ? InputRow(plan, item.tile.first + token) : -1;
    }
#pragma unroll
    for (int i = 0; i < Shape::kRows / Shape::kFillers; ++i) {
      const int32_t row = i * Shape::kFillers + Index();
      const int32_t part = row >= part_rows ? 1 : 0;
      const int32_t output = Min(item.first_output + row - part * part_rows, plan.width - 1);
      scales_[i] = Scales::OfRow(plan.weights, item.tile.group * plan.weights.outputs + part * plan.width + output);
    }
  }

  __device__ void CopyWeights(int32_t line, char* stage, CopyBarrier& filled) const {
    if (Index() == 0) {
      filled.ArriveWithTile(weights_, {item_.first_output, item_.tile.group * plan_.parts, line},
                            stage + plan_.ring.weights_offset, Shape::kRows * kCodeLineBytes<Element>,
                            Shape::kStreams ? ReadOncePolicy() : OrdinaryPolicy());
    }
    Scales::template Copy<Shape::kRows, Shape::kFillers>(plan_.weights, scales_, line,
                                                         SharedAddress(stage) + plan_.ring.scales_offset + Index() * 4);
  }

  // Lines past the tile's tokens keep what they held, and their sums are never used.
  __device__ void CopyInput(int32_t line, char* stage, CopyBarrier& filled) const {
    const uint32_t inputs = plan_.weights.inputs;
    const uint32_t column = line * kCodeLineColumns + column_;
    const Bf16* source = plan_.input + (column < inputs ? column : 0);
    const uint32_t target = SharedAddress(stage) + input_offset_;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int first = i * kTokensAtOnce;
      if (input_rows_[i] < 0) break;
      CopyAsync((target ^ first % 8 * 16) + first * kLineBytes,
                source + uint64_t{inputs} * static_cast<uint32_t>(input_rows_[i]), column < inputs);
    }
    filled.ArriveAfterCopies();
  }

 private:
  using Scales = LineScales<Element>;
  static constexpr int kLineVectors = kCodeLineColumns / 8;
  static constexpr int kTokensAtOnce = Shape::kFillers / kLineVectors;
  static constexpr int kCopies = Shape::kTokens / kTokensAtOnce;

  __device__ static int Index() { return threadIdx.x % Shape::kFillers; }

  const Plan& plan_;
  const CUtensorMap& weights_;
  Item item_;
  int32_t input_rows_[kCopies];
  uint32_t column_;
  uint32_t input_offset_;
  uint32_t scales_[Shape::kRows / Shape::kFillers];
};

// The first turn's weights do not wait for the previous kernel.
template <typename Element, typename Shape>
__device__ void FillRing(const Plan& plan, const CUtensorMap& weights, char* stages, LineRing::Barriers& barriers) {
  const LineRing& ring = plan.ring;
  RingPlace at;
  int32_t early = Min(ring.lines, ring.num_stages);
  ForEachItem<Shape>(plan, [&](const Item& item) {
    const Filler<Element, Shape> filler(plan, weights, item);
#pragma unroll 1
    for (int32_t line = 0; line < early; ++line) {
      filler.CopyWeights(line, stages + line * ring.stage_bytes, barriers.filled[line]);
    }
    WaitForPrevious();
#pragma unroll 1
    for (int32_t line = 0; line < ring.lines; ++line, at.Advance(ring.num_stages)) {
      char* stage = stages + at.stage * ring.stage_bytes;
      if (line >= early) {
        barriers.emptied[at.stage].Wait(at.parity ^ 1U);  // which a new barrier has passed
        filler.CopyWeights(line, stage, barriers.filled[at.stage]);
      }
      filler.CopyInput(line, stage, barriers.filled[at.stage]);
    }
    early = 0;
  });
  CommitCopies();
  WaitForWarpCopies<0>();
}

// Of every eight tokens, a lane has four sums: two tokens of its upper row, then the same of its lower one.
template <int kSums>
__device__ __forceinline__ void ScaleSums(const Plan& plan, const TokenTile& tile, float (&sums)[kSums]) {
#pragma unroll
  for (int i = 0; i < kSums / 2; ++i) {
    const int32_t token = Min(i / 2 * 8 + Lane() % 4 * 2 + i % 2, tile.count - 1);
    const float scale = __ldcg(plan.input_scales + InputRow(plan, tile.first + token));
    sums[i / 2 * 4 + i % 2] *= scale;
    sums[i / 2 * 4 + i % 2 + 2] *= scale;
  }
}

// A warp turns its sums, so that a lane has neighbouring outputs of one token. `pack` does that for four sums.
template <int kSums, typename Pack>
__device__ __forceinline__ void StorePacked(const Plan& plan, const TokenTile& tile, int32_t output,
                                            const float (&sums)[kSums], Pack pack) {
  Bf16* target = static_cast<Bf16*>(plan.output) + int64_t{tile.first + Lane() / 4} * plan.width + output;
#pragma unroll
  for (int i = 0; i < kSums; i += 4, target += 8 * plan.width) {
    auto packed = pack(sums + i);
    if (2 * i + Lane() / 4 < tile.count && output < plan.width) *reinterpret_cast<decltype(packed)*>(target) = packed;
  }
}

template <int kSums>
__device__ __forceinline__ void StoreSums(const Plan& plan, const Item& item, const float (&sums)[kSums]) {
  const int quad = Lane() % 4;
  const auto store_gated = [&](auto activate) {
    StorePacked(plan, item.tile, item.first_output + Warp() * 8 + quad * 2, sums, [&](const float* four) {
      return TransposeMatrix(PackBf16(activate(four[0]) * four[2], activate(four[1]) * four[3]));
    });
  };
  if (plan.ending == GroupedEnding::kGate) return store_gated([](float x) { return Silu(x); });
  if (plan.ending == GroupedEnding::kGeluGate) return store_gated([](float x) { return Gelu(x); });
  const int32_t output = item.first_output + Warp() * 16 + quad % 2 * 8 + quad / 2 * 4;
  StorePacked(plan, item.tile, output, sums, [&](const float* four) {
    const uint32_t upper = TransposeMatrix(PackBf16(four[0], four[1]));
    const uint32_t lower = TransposeMatrix(PackBf16(four[2], four[3]));
    const uint32_t other = __shfl_xor_sync(kAllLanes, quad % 2 == 0 ? lower : upper, 1);
    return quad % 2 == 0 ? uint2{upper, other} : uint2{other, lower};
  });
}

template <typename Element, typename Shape, int kTokens, bool kOneSlot>
__device__ __forceinline__ void MultiplyItem(const Plan& plan, const Item& item, uint32_t stages,
                                             LineRing::Barriers& barriers, RingPlace& at) {
  // With a gate, one lane gets both sums of an output.
  const int upper_row = Warp() * (plan.parts == 2 ? 8 : 16) + Lane() / 4;
  const int lower_row = upper_row + (plan.parts == 2 ? Shape::kRows / 2 : 8);
  const auto finish = [&](auto& sums) {
    if (plan.input_scales != nullptr) ScaleSums(plan, item.tile, sums);
    StoreSums(plan, item, sums);
  };
  if constexpr (Shape::kStreams) {
    WarpTile<Element, Shape::kRows> tile(upper_row, lower_row);
    if (item.tile.count <= 8) {
      tile.template Add<kOneSlot, 8>(plan.weights, plan.ring, stages, barriers, at);
    } else {
      tile.template Add<kOneSlot, 16>(plan.weights, plan.ring, stages, barriers, at);
    }
    finish(tile.sums);
  } else {
    WideningTile<Element, Shape::kRows, kTokens, /*kOverlaps=*/false> tile(upper_row, lower_row);
    tile.template Add<kOneSlot, true>(plan.weights, plan.ring, stages, barriers, plan.ring.lines, at);
    finish(tile.sums);
  }
}

template <typename Element, typename Shape, bool kOneSlot>
__global__ void __launch_bounds__(Shape::kThreads, Shape::kBlocks)
    HopperGroupedKernel(const __grid_constant__ Plan plan, const __grid_constant__ CUtensorMap weights) {
  extern __shared__ __align__(kTileAlignment) char stages[];
  auto& barriers = *reinterpret_cast<LineRing::Barriers*>(stages + Shape::kRingBytes);
  if (threadIdx.x == Shape::kThreads - 1) PrefetchTileMap(weights);
  if (threadIdx.x < plan.ring.num_stages) {
    barriers.filled[threadIdx.x].Init(1 + Shape::kFillers);
    barriers.emptied[threadIdx.x].Init(Shape::kWarpgroups * kWarpgroupThreads / kWarpSize);
  }
  __syncthreads();
  if (!plan.follows_product) WaitForPrevious();
  LetNextStart();

  if (Warpgroup() >= Shape::kWarpgroups) {
    // The launch gives every thread 96 registers, and the sums of a large tile need more.
    if constexpr (kHasWarpgroups && !Shape::kStreams) asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    FillRing<Element, Shape>(plan, weights, stages, barriers);
  } else {
    if constexpr (kHasWarpgroups && !Shape::kStreams) asm volatile("setmaxnreg.inc.sync.aligned.u32 104;");
    RingPlace at;
    ForEachItem<Shape>(plan, [&](const Item& item) {
      // An expert's last tile is often short.
      constexpr int kFewTokens = Min(Shape::kTokens, kOneSlot ? 32 : Shape::kTokens);
      constexpr int kSomeTokens = Min(Shape::kTokens, kOneSlot ? 64 : Shape::kTokens);
      const int32_t tokens = __shfl_sync(kAllLanes, item.tile.count, 0);
      if (kFewTokens < Shape::kTokens && tokens <= kFewTokens) {
        MultiplyItem<Element, Shape, kFewTokens, kOneSlot>(plan, item, SharedAddress(stages), barriers, at);
      } else if (kSomeTokens < Shape::kTokens && tokens <= kSomeTokens) {
        MultiplyItem<Element, Shape, kSomeTokens, kOneSlot>(plan, item, SharedAddress(stages), barriers, at);
      } else {
        MultiplyItem<Element, Shape, Shape::kTokens, kOneSlot>(plan, item, SharedAddress(stages), barriers, at);
      }
    });
  }
  WaitForPrevious();
}

int32_t PartsOf(GroupedEnding ending) { return ending == GroupedEnding::kStore ? 1 : 2; }

template <typename Element, typename Shape>
void MultiplyAs(const GroupedProduct& product, const TileList& list, cudaStream_t stream) {
  const WeightMatrix& weights = product.weights;
  const int32_t slots = LineScales<Element>::Slots(weights);
  LineRing ring{.lines = CeilDiv(weights.inputs, kCodeLineColumns), .panel_bytes = Shape::kTokens * kLineBytes};
  ring.scales_offset = kCodeLineColumns / kPanelColumns<Bf16> * ring.panel_bytes;
  ring.weights_offset = RoundUp(ring.scales_offset + slots * Shape::kRows * 4, kTileAlignment);
  ring.stage_bytes = ring.weights_offset + Shape::kRows * kCodeLineBytes<Element>;
  ring.num_stages = Min(Shape::kRingBytes / ring.stage_bytes, LineRing::kMaxStages);
  const int32_t parts = PartsOf(product.ending);
  const Plan plan{product, list, ring, parts, weights.outputs / parts, CeilDiv(weights.outputs, Shape::kRows)};
  const int32_t blocks = Min(list.capacity * plan.tile_items, Shape::kBlocks * Gpu().multiprocessors);
  Launch(slots == 1 ? HopperGroupedKernel<Element, Shape, true> : HopperGroupedKernel<Element, Shape, false>,
         {dim3(blocks), Shape::kThreads, Shape::kRingBytes + sizeof(LineRing::Barriers), Start::kEarly}, stream, plan,
         MapTiles<kCodeLineBytes<Element>>(static_cast<const Element*>(weights.data), plan.width,
                                           RowElements<Element>(weights.inputs), {Shape::kRows / parts, parts, 1},
                                           list.groups));
}

template <typename Element>
void Multiply(const GroupedProduct& product, const TileList& list, cudaStream_t stream) {
  (list.size == TileSize::kSmall ? MultiplyAs<Element, Streaming<Element>>
                                 : MultiplyAs<Element, Multiplying>)(product, list, stream);
}

}  // namespace

bool HasHopperGroupedProduct(const GroupedProduct& product) {
  const WeightMatrix& weights = product.weights;
  const bool has_ending = product.ending != GroupedEnding::kClampedGate && product.ending != GroupedEnding::kAdd;
  return HasWarpgroupProducts() && weights.is_quantized() && !weights.groups.is_mxfp4 && has_ending &&
         product.biases == nullptr && weights.outputs % 4 == 0;
}

void MultiplyGroupsOnHopper(const GroupedProduct& product, const TileList& tiles, cudaStream_t stream) {
  SFI_CHECK(HasHopperGroupedProduct(product));
  (product.weights.is_fp8() ? Multiply<Fp8> : Multiply<Int4>)(product, tiles, stream);
}

}  // namespace sfi::cuda
