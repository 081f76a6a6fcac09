#include <array>

#include "kernels/cuda/medium_batch_matmul.cuh"
#include "kernels/cuda/medium_batch_sums.cuh"

// Every block reads the input of all tokens for its columns, so with many tokens it needs many weight rows to make that
// worth while. A cluster of blocks therefore shares some rows, and each block has a part of the columns. At the end the
// blocks add up each other's sums, and each finishes some of the tokens.
namespace sfi::cuda {
namespace {

using namespace medium_batch;
using small_batch::Ending;
using small_batch::Operands;
using small_batch::RowsPerOutput;

constexpr int kMultiplyingThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kThreads = kMultiplyingThreads + kWarpSize;  // the last warp fills the ring
// With a bf16 matrix's ring, a multiprocessor also holds the next product's block. Clusters do not spread evenly, so it
// may get two of one product instead. That halves the speed of widening, so a quantised matrix's ring is just too large
// for it. If such a ring would have under three stages, it takes the multiprocessor's whole memory.
constexpr int kBf16RingBytes = 111 * 1024;
constexpr int kQuantizedRingBytes = 113 * 1024;
constexpr int kWholeRingBytes = 200 * 1024;
constexpr int kStagesInL2 = 2;  // past the ring's, that are fetched while the previous kernel runs
constexpr int kMaxClusterBlocks = 8;
constexpr int kNormParts = 64;  // in a step of these products, the later square sums are all zero
static_assert(kMediumBatchTokens == kTileLines && kMediumBatchHidden == kNormParts * kMaxRows);

struct alignas(kTileAlignment) Shared {
  LineRing::Barriers barriers;
  float norm_scales[kMediumBatchTokens];

  // It follows this, and holds float[token][kSumStride] in the end.
  __device__ char* Ring() { return reinterpret_cast<char*>(this + 1); }
};

__device__ void LoadNormScales(const Product& product, float* scales) {
  if (threadIdx.x >= 2 * RoundUp(product.tokens, kWarpSize / 2)) return;
  const int token = Min<int>(threadIdx.x / 2, product.tokens - 1);
  const auto* parts = reinterpret_cast<const float4*>(product.norm.square_sums + token * kSquareSumParts);
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kNormParts / 4; i += 2) {
    const float4 four = parts[i + threadIdx.x % 2];
    squares += (four.x + four.y) + (four.z + four.w);
  }
  squares = WarpReduce<2>(squares, Add{});
  if (threadIdx.x == 2 * token) scales[token] = rsqrtf(squares / product.weights.inputs + product.norm.epsilon);
}

__device__ __forceinline__ void SyncCluster() {
  if constexpr (kHasWarpgroups)
    asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
}

// Of the same place in another block's shared memory.
__device__ __forceinline__ float LoadFromCluster(const float* own, int block) {
  float value = 0;
  if constexpr (kHasWarpgroups) {
    asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %1, %2; ld.shared::cluster.f32 %0, [a];}"
                 : "=f"(value)
                 : "r"(SharedAddress(own)), "r"(block));
  }
  return value;
}

// By one warp.
template <Ending kEnding>
__device__ void FinishToken(const Product& product, Shared& shared, int token) {
  constexpr int kParts = RowsPerOutput(kEnding);
  constexpr int kLaneOutputs = kMaxRows / kParts / kWarpSize;
  const int32_t cluster = blockIdx.x / product.cluster_blocks;
  const int32_t first = cluster * product.cluster_outputs;
  const auto for_each_output = [&](auto use) {
#pragma unroll
    for (int i = 0; i < kLaneOutputs; ++i) {
      const int own = i * kWarpSize + Lane();
      if (own < Min(product.cluster_outputs, product.width - first)) use(i, own, token * product.width + first + own);
    }
  };
  float residual[kLaneOutputs] = {};
  Bf16 per_output[kLaneOutputs] = {};
  for_each_output([&](int i, int own, int32_t index) {
    if constexpr (kEnding == Ending::kResidual) residual[i] = static_cast<const float*>(product.output)[index];
    if (product.per_output != nullptr) per_output[i] = product.per_output[first + own];
  });
  const float* sums = reinterpret_cast<const float*>(shared.Ring()) + token * kSumStride + Lane();
  float totals[kParts][kLaneOutputs] = {};
#pragma unroll 4
  for (int block = 0; block < product.cluster_blocks; ++block) {
#pragma unroll
    for (int i = 0; i < kParts * kLaneOutputs; ++i) {
      const int row = i / kLaneOutputs * product.cluster_outputs + i % kLaneOutputs * kWarpSize;
      totals[i / kLaneOutputs][i % kLaneOutputs] += LoadFromCluster(sums + row, block);
    }
  }

  float squares = 0;
  const float scale = kEnding == Ending::kResidual ? 1 : shared.norm_scales[token];
  for_each_output([&](int i, int, int32_t index) {
    float value = totals[0][i] * scale + residual[i];
    if constexpr (kEnding == Ending::kGate) value = Silu(value) * totals[kParts - 1][i] * scale;
    if constexpr (kEnding == Ending::kResidual) {
      squares += value * value;
      product.norm.scaled[index] = ToBf16(value * ToFloat(per_output[i]));
    }
    if constexpr (kEnding == Ending::kResidual || kEnding == Ending::kLogits) {
      static_cast<float*>(product.output)[index] = value;
    } else {
      static_cast<Bf16*>(product.output)[index] = ToBf16(value + ToFloat(per_output[i]));
    }
  });
  if constexpr (kEnding == Ending::kResidual) {
    squares = WarpReduce(squares, Add{});
    const int32_t clusters = gridDim.x / product.cluster_blocks;
    for (int32_t part = cluster + Lane() * clusters; part < kNormParts; part += kWarpSize * clusters) {
      product.norm.square_sums[token * kSquareSumParts + part] = part == cluster ? squares : 0;
    }
  }
}

struct TileMaps {
  CUtensorMap weights;
  CUtensorMap input;
};

template <typename Element>
__device__ __forceinline__ void CopyInput(const LineRing& ring, const TileMaps& maps, int32_t stage, int32_t line,
                                          Shared& shared) {
  shared.barriers.filled[stage].ArriveWithTile(maps.input, {0, 0, line * kStagePanels<Element>},
                                               shared.Ring() + stage * ring.stage_bytes,
                                               kStagePanels<Element> * ring.panel_bytes, OrdinaryPolicy());
}

// By one warp. The first turn's weights do not wait for the previous kernel. Its input is left to the other warps, for
// the reason that MultiplyShare gives.
template <typename Element>
__device__ void FillRing(const Product& product, const TileMaps& maps, int32_t first_line, int32_t lines,
                         Shared& shared) {
  const LineRing& ring = product.ring;
  const int32_t first_output = blockIdx.x / product.cluster_blocks * product.cluster_outputs;
  [[maybe_unused]] uint32_t scales[kMaxRows / kWarpSize];
  if constexpr (kIsQuantized<Element>) {
#pragma unroll
    for (int i = 0; i < kMaxRows / kWarpSize; ++i) {
      const int32_t row = Min(i * kWarpSize + Lane(), product.cluster_rows - 1);
      const int32_t part = row >= product.cluster_outputs ? 1 : 0;
      const int32_t output = Min(first_output + row - part * product.cluster_outputs, product.width - 1);
      scales[i] = LineScales<Element>::OfRow(product.weights, part * product.width + output);
    }
  }
  const auto copy_weights = [&](int32_t stage, int32_t line) {
    char* target = shared.Ring() + stage * ring.stage_bytes;
    CopyBarrier& filled = shared.barriers.filled[stage];
    if (Lane() == 0) {
      filled.ArriveWithTile(maps.weights, {first_output, 0, first_line + line}, target + ring.weights_offset,
                            product.cluster_rows * kWeightLineBytes<Element>, ReadOncePolicy());
    }
    if constexpr (kIsQuantized<Element>) {
      LineScales<Element>::template Copy<kMaxRows, kWarpSize>(product.weights, scales, first_line + line,
                                                              SharedAddress(target) + ring.scales_offset + Lane() * 4);
      filled.ArriveAfterCopies();
    }
  };

  const int32_t first_turn = Min(ring.num_stages, lines);
  if (Lane() == 0) PrefetchTileMap(maps.input);
  for (int32_t line = 0; line < first_turn; ++line) copy_weights(line, line);
  for (int32_t line = first_turn; Lane() == 0 && line < Min(first_turn + kStagesInL2, lines); ++line) {
    PrefetchTileToL2(maps.weights, {first_output, 0, first_line + line}, ReadOncePolicy());
  }
  WaitForPrevious();
  RingPlace at;
  for (int32_t line = first_turn; line < lines; ++line, at.Advance(ring.num_stages)) {
    shared.barriers.emptied[at.stage].Wait(at.parity);
    if (Lane() == 0) CopyInput<Element>(ring, maps, at.stage, first_line + line, shared);
    copy_weights(at.stage, line);
  }
}

template <typename Element, int kTokens>
__global__ void __launch_bounds__(kThreads, 2)
    MediumBatchKernel(const __grid_constant__ Product product, const __grid_constant__ TileMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  LetNextStart();
  const int32_t rank = blockIdx.x % product.cluster_blocks;
  const int32_t first_line = rank * product.ring.lines / product.cluster_blocks;
  const int32_t lines = (rank + 1) * product.ring.lines / product.cluster_blocks - first_line;
  const int32_t busy_warpgroups = CeilDiv(product.cluster_rows, kTileLines);
  if (threadIdx.x == kMultiplyingThreads) PrefetchTileMap(maps.weights);
  if (threadIdx.x < product.ring.num_stages) {
    shared.barriers.filled[threadIdx.x].Init(kIsQuantized<Element> ? 2 + kWarpSize : 2);
    shared.barriers.emptied[threadIdx.x].Init(busy_warpgroups * kWarpgroupThreads / kWarpSize);
  }
  __syncthreads();

  const int warpgroup = Warpgroup();
  if (warpgroup == kWarpgroups) {
    FillRing<Element>(product, maps, first_line, lines, shared);
  } else {
    WaitForPrevious();
    if (Lane() == 0 && Warp() < Min(product.ring.num_stages, lines)) {
      CopyInput<Element>(product.ring, maps, Warp(), first_line + Warp(), shared);
    }
    __syncwarp();
    if (product.ending != Ending::kResidual) LoadNormScales(product, shared.norm_scales);
    Sums<Element, kTokens> sums(warpgroup * kTileLines);
    if (warpgroup < busy_warpgroups) sums.Add(product, SharedAddress(shared.Ring()), shared.barriers, lines);
    SyncFirstThreads<kMultiplyingThreads>();
    sums.Store(reinterpret_cast<float*>(shared.Ring()));
  }
  SyncCluster();
  for (int token = Warp() * product.cluster_blocks + rank; token < product.tokens;
       token += kThreads / kWarpSize * product.cluster_blocks) {
    switch (product.ending) {
      case Ending::kStore:
        FinishToken<Ending::kStore>(product, shared, token);
        break;
      case Ending::kLogits:
        FinishToken<Ending::kLogits>(product, shared, token);
        break;
      case Ending::kGate:
        FinishToken<Ending::kGate>(product, shared, token);
        break;
      case Ending::kResidual:
        FinishToken<Ending::kResidual>(product, shared, token);
    }
  }
  if (product.cluster_blocks > 1) SyncCluster();  // the others may still read this block's sums
}

__global__ void ClusterProbe() {}

// With one block on each multiprocessor. A cluster cannot span their groups, whose sizes differ from card to card.
int32_t ClustersAtOnce(int32_t blocks) {
  static const auto by_blocks = [] {
    constexpr size_t kOverHalf = kWholeRingBytes;
    SFI_CUDA_CHECK(cudaFuncSetAttribute(ClusterProbe, cudaFuncAttributeMaxDynamicSharedMemorySize, kOverHalf));
    std::array<int, kMaxClusterBlocks + 1> counts{0, Gpu().multiprocessors};
    for (uint32_t size = 2; size <= kMaxClusterBlocks; size *= 2) {
      cudaLaunchAttribute cluster{.id = cudaLaunchAttributeClusterDimension, .val = {.clusterDim = {size, 1, 1}}};
      const cudaLaunchConfig_t config{dim3(size), dim3(kWarpSize), kOverHalf, nullptr, &cluster, 1};
      SFI_CUDA_CHECK(cudaOccupancyMaxActiveClusters(&counts[size], ClusterProbe, &config));
    }
    return counts;
  }();
  return by_blocks[blocks];
}

// The largest clusters that can have all the rows at once. Failing that, single blocks in equal waves.
template <typename Element>
Product Divide(const Operands& operands, Ending ending) {
  Product product{operands, ending};
  LineRing& ring = product.ring;
  product.width = operands.weights.outputs / RowsPerOutput(ending);
  const int32_t most_outputs = kMaxRows / RowsPerOutput(ending);
  ring.lines = CeilDiv(operands.weights.inputs, kStageColumns<Element>);
  int32_t blocks = kMaxClusterBlocks;
  while (blocks > 1 && (blocks > ring.lines || ClustersAtOnce(blocks) * most_outputs < product.width)) blocks /= 2;
  int32_t clusters = RoundUp(CeilDiv(product.width, most_outputs), ClustersAtOnce(blocks));
  if (ending == Ending::kResidual) clusters = Min(clusters, kNormParts);
  product.cluster_blocks = blocks;
  product.cluster_outputs = CeilDiv(product.width, clusters);
  product.cluster_rows = product.cluster_outputs * RowsPerOutput(ending);
  // A second panel must be aligned.
  ring.panel_bytes = RoundUp(operands.tokens * kLineBytes, kStagePanels<Element> == 1 ? 1 : kTileAlignment);
  ring.scales_offset = kStagePanels<Element> * ring.panel_bytes;
  const int32_t slots = kIsQuantized<Element> ? LineScales<Element>::Slots(operands.weights) : 0;
  ring.weights_offset = RoundUp(ring.scales_offset + slots * kMaxRows * 4, kTileAlignment);
  ring.stage_bytes = ring.weights_offset + RoundUp(product.cluster_rows * kWeightLineBytes<Element>, kTileAlignment);
  const int32_t last_stage_bytes = ring.weights_offset + kMaxRows * kWeightLineBytes<Element>;
  const auto stages_in = [&](int32_t bytes) { return (bytes - last_stage_bytes) / ring.stage_bytes + 1; };
  product.ring_bytes = kIsQuantized<Element> ? kQuantizedRingBytes : kBf16RingBytes;
  if (stages_in(product.ring_bytes) < 3) product.ring_bytes = kWholeRingBytes;
  ring.num_stages = Min(stages_in(product.ring_bytes), LineRing::kMaxStages);
  return product;
}

template <typename Element, int kTokens>
void Multiply(Ending ending, const Operands& operands, cudaStream_t stream) {
  const Product product = Divide<Element>(operands, ending);
  const WeightMatrix& weights = operands.weights;
  const int32_t blocks = CeilDiv(product.width, product.cluster_outputs) * product.cluster_blocks;
  const TileMaps maps{MapTiles<kWeightLineBytes<Element>>(static_cast<const Element*>(weights.data), product.width,
                                                          RowElements<Element>(weights.inputs),
                                                          {product.cluster_outputs, RowsPerOutput(ending), 1}),
                      MapTiles(operands.input, operands.tokens, weights.inputs,
                               {product.ring.panel_bytes / kLineBytes, 1, kStagePanels<Element>})};
  Launch(MediumBatchKernel<Element, kTokens>,
         {dim3(blocks), kThreads, sizeof(Shared) + product.ring_bytes, Start::kEarly, product.cluster_blocks}, stream,
         product, maps);
}

template <typename Element>
void MultiplyQuantized(Ending ending, const Operands& operands, cudaStream_t stream) {
  (operands.tokens <= 32 ? Multiply<Element, 32> : Multiply<Element, kMediumBatchTokens>)(ending, operands, stream);
}

}  // namespace

bool HasWarpgroupProducts() {
#ifdef SFI_WITH_HOPPER
  return Gpu().code_architecture == 90;
#else
  return false;
#endif
}

bool HasMediumBatchProduct(const WeightMatrix& weights) {
  return HasWarpgroupProducts() && weights.inputs % kPanelColumns<Bf16> == 0;
}

void MultiplyMediumBatch(Ending ending, const Operands& operands, cudaStream_t stream) {
  SFI_CHECK(operands.tokens <= kMediumBatchTokens && HasMediumBatchProduct(operands.weights));
  SFI_CHECK(ending != Ending::kResidual || operands.weights.outputs <= kMediumBatchHidden);
  if (operands.weights.is_int4()) return MultiplyQuantized<Int4>(ending, operands, stream);
  (operands.weights.is_fp8() ? MultiplyQuantized<Fp8> : Multiply<Bf16, kMediumBatchTokens>)(ending, operands, stream);
}

}  // namespace sfi::cuda
