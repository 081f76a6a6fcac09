#include "kernels/cuda/between_products.cuh"
#include "kernels/cuda/delta_token.cuh"
#include "kernels/cuda/tile_copy.cuh"

// A block has one value head of one row, with the state in registers. It goes through the kept tokens, which
// need not wait for the projection, and then the row's own. Latency bounds it, so each half fetches all that it needs
// at once, and then works in shared memory.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kBlocksAtOnce = 2;  // on a multiprocessor
constexpr int kRoundTokens = kWarps;
constexpr int kPartVectors = kDeltaHeadDim / 8;
constexpr int kInputVectors = kDeltaParts * kPartVectors;
constexpr int kMaxTokens = 2 * kMaxRowTokens;  // kept and own

// Tokens are counted from the end of the state.
struct Shared {
  DeltaInput inputs[kDeltaTail + kMaxTokens];
  Bf16 z[kMaxRowTokens][kDeltaHeadDim];
  Bf16 taps[kDeltaParts][kDeltaHeadDim * kConvolutionTaps];
  Bf16 gains[kDeltaHeadDim];
  DeltaGates gates[kMaxTokens];
  float4 gate_sums[kWarps];
  // Of a round of tokens.
  float4 parts[kRoundTokens][kDeltaParts][kWarpSize];
  float4 reads[kRoundTokens][kWarpSize];
};

// By the block. source_of(i) gives the 16 bytes that go i-th.
template <typename SourceOf>
__device__ void Fetch(void* target, int32_t vectors, SourceOf source_of) {
#pragma unroll 1
  for (int32_t i = threadIdx.x; i < vectors; i += kThreads)
    CopyAsync(SharedAddress(target) + 16 * i, source_of(i), true);
}

__device__ void FetchRun(void* target, const void* source, int32_t vectors) {
  Fetch(target, vectors, [source](int32_t i) { return static_cast<const uint4*>(source) + i; });
}

__device__ void AwaitFetches() {
  CommitCopies();
  WaitForWarpCopies<0>();
  __syncthreads();
}

__device__ void StoreRun(void* target, const void* source, int32_t vectors) {
#pragma unroll 1
  for (int32_t i = threadIdx.x; i < vectors; i += kThreads) {
    static_cast<uint4*>(target)[i] = static_cast<const uint4*>(source)[i];
  }
}

// A head's row of b, or of a.
__device__ const Bf16* GateWeights(const GateProduct& product, int gate, int32_t head) {
  const WeightMatrix& weights = product.weights;
  return static_cast<const Bf16*>(weights.data) + (gate * weights.outputs / 2 + head) * weights.inputs;
}

// A warp's share of the token's b, a and sum of squares.
__device__ float4 SumGates(const GateProduct& product, int32_t token, int32_t head) {
  static_assert(kSquareSumParts == kThreads);
  const int32_t hidden = product.weights.inputs;
  const float squares = product.input.square_sums[token * kSquareSumParts + threadIdx.x];
  float sums[2] = {};
#pragma unroll 1
  for (int32_t i = 8 * threadIdx.x; i < hidden; i += 8 * kThreads) {
    const auto dot = [](uint32_t a, uint32_t b) { return LowFloat(a) * LowFloat(b) + HighFloat(a) * HighFloat(b); };
    const uint4 x = *reinterpret_cast<const uint4*>(product.input.scaled + token * hidden + i);
#pragma unroll
    for (int gate = 0; gate < 2; ++gate) {
      const uint4 w = *reinterpret_cast<const uint4*>(GateWeights(product, gate, head) + i);
      sums[gate] += (dot(x.x, w.x) + dot(x.y, w.y)) + (dot(x.z, w.z) + dot(x.w, w.w));
    }
  }
  return {WarpReduce(sums[0], Add{}), WarpReduce(sums[1], Add{}), WarpReduce(squares, Add{}), 0};
}

// Eight lanes share a value dimension, and take its key dimensions in turns of four. A thread has four such shares.
class StateShare {
 public:
  __device__ explicit StateShare(DeltaState& state)
      : home_(reinterpret_cast<float4*>(state.matrix[Dimension(0)]) + Lane() % kLanes) {
    ForEachQuad([this](int row, int i) { quads_[row][i] = __ldcs(Home(row, i)); });
  }

  __device__ void Update(const float4* key, const float* value, DeltaGates gates) {
    const float decay = __expf(gates.log_decay);
    float changes[kRows];
    Multiply(key, changes);
#pragma unroll
    for (int row = 0; row < kRows; ++row) changes[row] = gates.beta * (value[Dimension(row)] - decay * changes[row]);
    ForEachQuad([&](int row, int i) {
      const float4 k = key[i * kLanes + Lane() % kLanes];
      const float change = changes[row];
      float4& s = quads_[row][i];
      s = {fmaf(k.x, change, decay * s.x), fmaf(k.y, change, decay * s.y), fmaf(k.z, change, decay * s.z),
           fmaf(k.w, change, decay * s.w)};
    });
  }

  __device__ void Read(const float4* query, float* reads) const {
    float sums[kRows];
    Multiply(query, sums);
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      if (Lane() % kLanes == 0) reads[Dimension(row)] = sums[row];
    }
  }

  __device__ void Store() const {
    ForEachQuad([this](int row, int i) { __stcs(Home(row, i), quads_[row][i]); });
  }

 private:
  static constexpr int kLanes = 8;
  static constexpr int kRowsAtOnce = kThreads / kLanes;
  static constexpr int kRows = kDeltaHeadDim / kRowsAtOnce;
  static constexpr int kQuads = kDeltaHeadDim / 4 / kLanes;

  __device__ static int Dimension(int row) { return row * kRowsAtOnce + threadIdx.x / kLanes; }
  __device__ float4* Home(int row, int i) const { return home_ + row * kRowsAtOnce * kDeltaHeadDim / 4 + i * kLanes; }

  template <typename Use>
  __device__ __forceinline__ static void ForEachQuad(Use use) {
#pragma unroll
    for (int i = 0; i < kRows * kQuads; ++i) use(i % kRows, i / kRows);
  }

  __device__ __forceinline__ void Multiply(const float4* vector, float (&sums)[kRows]) const {
    ForEachQuad([&](int row, int i) {
      const float4 v = vector[i * kLanes + Lane() % kLanes];
      const float4 s = quads_[row][i];
      sums[row] = fmaf(s.x, v.x, fmaf(s.y, v.y, fmaf(s.z, v.z, fmaf(s.w, v.w, i == 0 ? 0 : sums[row]))));
    });
#pragma unroll
    for (float& sum : sums) sum = WarpReduce<kLanes>(sum, Add{});
  }

  float4* home_;
  float4 quads_[kRows][kQuads];
};

__global__ void __launch_bounds__(kThreads, kBlocksAtOnce)
    DeltaDecodeKernel(const __grid_constant__ DeltaLayer layer, const __grid_constant__ GateProduct product, Step step,
                      BetweenProducts grid, int32_t wave_rows) {
  extern __shared__ Shared memory[];
  Shared& shared = memory[0];
  const int32_t row_index = blockIdx.x / layer.shape.value_heads;
  const int32_t head = blockIdx.x % layer.shape.value_heads;
  if (!grid.Begin()) return WaitForPrevious();
  const bool projects_gates = product.weights.data != nullptr;
  const int32_t first_token = projects_gates ? row_index : step.spans[row_index].first_token;
  if (row_index >= step.header->num_decode_rows) return WaitForPrevious();
  const StepRow& row = step.rows[first_token];
  const int32_t folded = row.unfolded;
  const int32_t skipped = row.place.drafts_before;
  const int32_t replayed = folded + skipped;  // one of the two is zero
  const int32_t row_tokens = row.place.row_tokens;
  // Earlier steps wrote these two, and no other block touches them. So they need not wait for the previous kernel.
  DeltaState& state = layer.states[int64_t{row.slot} * layer.slot_heads + head];
  DeltaKept& kept = layer.kept[int64_t{row.slot} * layer.slot_heads + head];

  FetchRun(shared.inputs, state.tail, kDeltaTail * kInputVectors);
  FetchRun(shared.inputs + kDeltaTail, kept.inputs, replayed * kInputVectors);
  constexpr int kTapVectors = kPartVectors * kConvolutionTaps;
  Fetch(shared.taps, kDeltaParts * kTapVectors,
        [&](int32_t i) { return TapsOf(layer, i / kTapVectors, head) + i % kTapVectors * 8; });
  FetchRun(shared.gains, layer.weights.norm, kPartVectors);
  StateShare share(state);
  for (int32_t i = 64 * (threadIdx.x / 2); projects_gates && i < product.weights.inputs; i += 32 * kThreads) {
    PrefetchToL2(GateWeights(product, threadIdx.x % 2, head) + i);
  }
  const float log_rate = layer.weights.log_rates[head];
  const float decay_bias = layer.weights.decay_biases[head];
  if (threadIdx.x < replayed) shared.gates[threadIdx.x] = kept.gates[threadIdx.x];
  // Memory would idle while the blocks multiply, so each fetches the state of one that starts in the next wave.
  if (const int32_t later = row_index + wave_rows;
      threadIdx.x == kThreads - 1 && later < step.header->num_decode_rows) {
    const int64_t slot = step.rows[step.spans[later].first_token].slot;
    PrefetchRunToL2(layer.states + slot * layer.slot_heads + head, sizeof(DeltaState));
  }
  AwaitFetches();

#pragma unroll 1
  for (int32_t first = 0, count = 0; first < replayed + row_tokens; first += count) {
    const bool is_own = first >= replayed;
    count = Min(kRoundTokens, replayed + (is_own ? row_tokens : 0) - first);
    if (first == replayed) {
      WaitForPrevious();
      Fetch(shared.inputs + kDeltaTail + replayed, row_tokens * kInputVectors, [&](int32_t i) {
        return ProjectedPart(layer, first_token + i / kInputVectors, i / kPartVectors % kDeltaParts, head) +
               i % kPartVectors * 8;
      });
      Fetch(shared.z, row_tokens * kPartVectors, [&](int32_t i) {
        return ProjectedPart(layer, first_token + i / kPartVectors, 3, head) + i % kPartVectors * 8;
      });
      if (projects_gates) {
        const float4 sums = SumGates(product, first_token, head);
        if (Lane() == 0) shared.gate_sums[Warp()] = sums;
      } else if (threadIdx.x < row_tokens) {
        shared.gates[replayed + threadIdx.x] = GatesOf(layer, first_token + threadIdx.x, head);
      }
      AwaitFetches();
      if (projects_gates && threadIdx.x == kThreads - 1) {
        float3 total{};
        for (const float4 sums : shared.gate_sums) total = {total.x + sums.x, total.y + sums.y, total.z + sums.z};
        const float scale = rsqrtf(total.z / product.weights.inputs + product.input.epsilon);
        shared.gates[replayed] = DeltaGates::Of(total.x * scale, total.y * scale, log_rate, decay_bias);
      }
    }

#pragma unroll 1
    for (int32_t i = Warp(); i < count * kDeltaParts; i += kWarps) {
      const int32_t token = i / kDeltaParts;
      const int part = i % kDeltaParts;
      shared.parts[token][part][Lane()] = Activate(LaneTaps::Load(shared.taps[part]), part, [&](int back) {
        return LoadShare(shared.inputs[kDeltaTail + first + token - back].parts[part]);
      });
    }
    __syncthreads();
#pragma unroll 1
    for (int32_t i = 0; i < count; ++i) {
      const auto& [query, key, value] = shared.parts[i];
      share.Update(key, reinterpret_cast<const float*>(value), shared.gates[first + i]);
      if (first + i + 1 == folded) share.Store();
      if (is_own) share.Read(query, reinterpret_cast<float*>(shared.reads[i]));
    }
    __syncthreads();
    if (const int32_t own = first - replayed + Warp(); is_own && Warp() < count) {
      WriteOutput(layer, first_token + own, head, shared.reads[Warp()][Lane()], shared.z[own], shared.gains);
    }
  }

  if (folded > 0) StoreRun(state.tail, shared.inputs + folded, kDeltaTail * kInputVectors);
  StoreRun(kept.inputs + skipped, shared.inputs + kDeltaTail + replayed, row_tokens * kInputVectors);
  if (threadIdx.x < row_tokens) kept.gates[skipped + threadIdx.x] = shared.gates[replayed + threadIdx.x];
}

}  // namespace

void DecodeDeltaNet(const DeltaLayer& layer, const GateProduct& gates, const Step& step, int32_t rows,
                    cudaStream_t stream) {
  const BetweenProducts grid(rows * layer.shape.value_heads);
  Launch(DeltaDecodeKernel, grid.Shape(kThreads, sizeof(Shared)), stream, layer, gates, step, grid,
         CeilDiv(kBlocksAtOnce * Gpu().multiprocessors, layer.shape.value_heads));
}

}  // namespace sfi::cuda
