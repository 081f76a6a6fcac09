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

constexpr int kWarpgroups = 3;  // each multiplies a tile of the rows
constexpr int kThreads = kWarpgroups * kWarpgroupThreads;
constexpr int kMaxRows = kWarpgroups * kTileLines;
constexpr int kSumStride = kMaxRows + 8;  // clear of bank conflicts
constexpr int kRingBytes = 111 * 1024;    // a multiprocessor then also holds the next kernel's block
constexpr int kMaxStages = 8;
constexpr int kStagesInL2 = 2;  // past the ring's, that are fetched while the previous kernel runs
constexpr int kMaxClusterBlocks = 8;
constexpr int kNormParts = 64;  // in a step of these products, the later square sums are all zero
static_assert(kMediumBatchTokens == kTileLines && kMediumBatchHidden == kNormParts * kMaxRows);

struct Shared {
  char ring[kRingBytes];  // in the end: float[token][kSumStride]
  CopyBarrier filled[kMaxStages];
  float norm_scales[kMediumBatchTokens];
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
__device__ void FinishToken(const Product& product, const Shared& shared, int token) {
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
  const float* sums = reinterpret_cast<const float*>(shared.ring) + token * kSumStride + Lane();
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

template <typename Element, Ending kEnding>
__global__ void __launch_bounds__(kThreads, 2)
    MediumBatchKernel(const __grid_constant__ Product product, const __grid_constant__ CUtensorMap weights,
                      const __grid_constant__ CUtensorMap input) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  LetNextStart();
  const int32_t rank = blockIdx.x % product.cluster_blocks;
  const int32_t first_line = rank * product.lines / product.cluster_blocks;
  const int32_t lines = (rank + 1) * product.lines / product.cluster_blocks - first_line;
  const int32_t first_output = blockIdx.x / product.cluster_blocks * product.cluster_outputs;
  const int32_t rows = product.cluster_outputs * RowsPerOutput(kEnding);
  const auto copy_weights = [&](int32_t stage, int32_t line) {
    shared.filled[stage].ArriveWithTile(weights, {first_output, 0, first_line + line},
                                        shared.ring + stage * product.stage_bytes + product.weights_offset,
                                        rows * kWeightLineBytes<Element>, ReadOncePolicy());
  };
  const auto copy_input = [&](int32_t stage, int32_t line) {
    shared.filled[stage].ArriveWithTile(input, {0, 0, (first_line + line) * kStagePanels<Element>},
                                        shared.ring + stage * product.stage_bytes,
                                        kStagePanels<Element> * product.input_lines * kLineBytes, OrdinaryPolicy());
  };

  const int32_t first_turn = Min(product.num_stages, lines);
  if (threadIdx.x == 0) {
    PrefetchTileMap(input);
    for (int32_t stage = 0; stage < first_turn; ++stage) {
      shared.filled[stage].Init(2);
      copy_weights(stage, stage);
    }
    for (int32_t line = first_turn; line < Min(first_turn + kStagesInL2, lines); ++line) {
      PrefetchTileToL2(weights, {first_output, 0, first_line + line}, ReadOncePolicy());
    }
  }
  __syncthreads();
  Sums<Element> sums(product, {first_output, RowsPerOutput(kEnding), first_line, lines});
  WaitForPrevious();
  for (int32_t stage = 0; threadIdx.x == 0 && stage < first_turn; ++stage) copy_input(stage, stage);
  if constexpr (kEnding != Ending::kResidual) LoadNormScales(product, shared.norm_scales);

  for (int32_t line = 0, stage = 0, parity = 0; line < lines; ++line) {
    shared.filled[stage].Wait(parity);
    sums.Add(SharedAddress(shared.ring) + stage * product.stage_bytes, first_line + line);
    __syncthreads();
    if (threadIdx.x == 0 && line + product.num_stages < lines) {
      copy_weights(stage, line + product.num_stages);
      copy_input(stage, line + product.num_stages);
    }
    if (++stage == product.num_stages) {
      stage = 0;
      parity ^= 1;
    }
  }

  sums.Store(reinterpret_cast<float*>(shared.ring), kSumStride);
  SyncCluster();
  for (int token = Warp() * product.cluster_blocks + rank; token < product.tokens;
       token += kThreads / kWarpSize * product.cluster_blocks) {
    FinishToken<kEnding>(product, shared, token);
  }
  if (product.cluster_blocks > 1) SyncCluster();  // the others may still read this block's sums
}

__global__ void ClusterProbe() {}

// With one block on each multiprocessor. A cluster cannot span their groups, whose sizes differ from card to card.
int32_t ClustersAtOnce(int32_t blocks) {
  static const auto by_blocks = [] {
    constexpr size_t kOverHalf = 2 * kRingBytes;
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
  Product product{operands};
  product.width = operands.weights.outputs / RowsPerOutput(ending);
  const int32_t most_outputs = kMaxRows / RowsPerOutput(ending);
  product.lines = CeilDiv(operands.weights.inputs, kStageColumns<Element>);
  int32_t blocks = kMaxClusterBlocks;
  while (blocks > 1 && (blocks > product.lines || ClustersAtOnce(blocks) * most_outputs < product.width)) blocks /= 2;
  int32_t clusters = RoundUp(CeilDiv(product.width, most_outputs), ClustersAtOnce(blocks));
  if (ending == Ending::kResidual) clusters = Min(clusters, kNormParts);
  product.cluster_blocks = blocks;
  product.cluster_outputs = CeilDiv(product.width, clusters);
  const int32_t rows = product.cluster_outputs * RowsPerOutput(ending);
  product.input_lines =
      kStagePanels<Element> == 1 ? operands.tokens : RoundUp(operands.tokens, kTileAlignment / kLineBytes);
  product.weights_offset = RoundUp(kStagePanels<Element> * product.input_lines * kLineBytes, kTileAlignment);
  product.stage_bytes = product.weights_offset + RoundUp(rows * kWeightLineBytes<Element>, kTileAlignment);
  const int32_t last_stage_bytes = product.weights_offset + kMaxRows * kWeightLineBytes<Element>;
  product.num_stages = Min((kRingBytes - last_stage_bytes) / product.stage_bytes + 1, kMaxStages);
  return product;
}

template <typename Element, Ending kEnding>
void MultiplyAs(const Operands& operands, cudaStream_t stream) {
  const Product product = Divide<Element>(operands, kEnding);
  const WeightMatrix& weights = operands.weights;
  const int32_t blocks = CeilDiv(product.width, product.cluster_outputs) * product.cluster_blocks;
  Launch(MediumBatchKernel<Element, kEnding>,
         {dim3(blocks), kThreads, sizeof(Shared), Start::kEarly, product.cluster_blocks}, stream, product,
         MapTiles<kWeightLineBytes<Element>>(static_cast<const Element*>(weights.data), product.width,
                                             RowElements<Element>(weights.inputs),
                                             {product.cluster_outputs, RowsPerOutput(kEnding), 1}),
         MapTiles(operands.input, operands.tokens, weights.inputs, {product.input_lines, 1, kStagePanels<Element>}));
}

template <Ending kEnding>
void Multiply(const Operands& operands, cudaStream_t stream) {
  if (operands.weights.is_int4()) return MultiplyAs<Int4, kEnding>(operands, stream);
  (operands.weights.is_fp8() ? MultiplyAs<Fp8, kEnding> : MultiplyAs<Bf16, kEnding>)(operands, stream);
}

}  // namespace

bool HasMediumBatchProduct([[maybe_unused]] const WeightMatrix& weights) {
#ifdef SFI_WITH_HOPPER
  return Gpu().code_architecture == 90 && weights.inputs % kPanelColumns<Bf16> == 0;
#else
  return false;
#endif
}

void MultiplyMediumBatch(Ending ending, const Operands& operands, cudaStream_t stream) {
  SFI_CHECK(operands.tokens <= kMediumBatchTokens && HasMediumBatchProduct(operands.weights));
  SFI_CHECK(ending != Ending::kResidual || operands.weights.outputs <= kMediumBatchHidden);
  switch (ending) {
    case Ending::kStore:
      return Multiply<Ending::kStore>(operands, stream);
    case Ending::kLogits:
      return MultiplyAs<Bf16, Ending::kLogits>(operands, stream);
    case Ending::kGate:
      return Multiply<Ending::kGate>(operands, stream);
    case Ending::kResidual:
      return Multiply<Ending::kResidual>(operands, stream);
  }
}

}  // namespace sfi::cuda
