#include "kernels/cuda/between_products.cuh"
#include "kernels/cuda/delta_token.cuh"

// A block has one value head of one row, with the state in registers. It goes through the kept tokens and then the
// row's own, in rounds of one token for each warp.
namespace sfi::cuda {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * kWarpSize;
// Two threads share a value dimension, and take its key dimensions in turns of four.
constexpr int kQuads = kDeltaHeadDim / 8;
static_assert(kThreads == 2 * kDeltaHeadDim);

struct Round {
  float4 parts[kWarps][kDeltaParts][kWarpSize];
  float4 reads[kWarps][kWarpSize];
  DeltaGates gates[kWarps];
};

class StateShare {
 public:
  __device__ explicit StateShare(DeltaState& state)
      : home_(reinterpret_cast<float4*>(state.matrix[Dimension()]) + threadIdx.x % 2) {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) quads_[i] = __ldcs(home_ + 2 * i);
  }

  __device__ static int Dimension() { return threadIdx.x / 2; }

  __device__ float Read(const float4* key) const {
    float4 sums{};
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 k = key[2 * i + threadIdx.x % 2];
      const float4 s = quads_[i];
      sums = {fmaf(s.x, k.x, sums.x), fmaf(s.y, k.y, sums.y), fmaf(s.z, k.z, sums.z), fmaf(s.w, k.w, sums.w)};
    }
    return WarpReduce<2>((sums.x + sums.y) + (sums.z + sums.w), Add{});
  }

  __device__ void Update(const float4* key, float value, DeltaGates gates) {
    const float decay = __expf(gates.log_decay);
    const float change = gates.beta * (value - decay * Read(key));
#pragma unroll
    for (int i = 0; i < kQuads; ++i) {
      const float4 k = key[2 * i + threadIdx.x % 2];
      float4& s = quads_[i];
      s = {fmaf(k.x, change, decay * s.x), fmaf(k.y, change, decay * s.y), fmaf(k.z, change, decay * s.z),
           fmaf(k.w, change, decay * s.w)};
    }
  }

  __device__ void Store() const {
#pragma unroll
    for (int i = 0; i < kQuads; ++i) __stcs(home_ + 2 * i, quads_[i]);
  }

 private:
  float4* home_;
  float4 quads_[kQuads];
};

__global__ void __launch_bounds__(kThreads, 2)
    DeltaDecodeKernel(const __grid_constant__ DeltaLayer layer, Step step, BetweenProducts grid) {
  __shared__ Round round;
  const int32_t row_index = blockIdx.x / layer.shape.value_heads;
  const int32_t head = blockIdx.x % layer.shape.value_heads;
  if (!grid.Begin() || row_index >= step.header->num_decode_rows) return WaitForPrevious();
  const int32_t first_token = step.spans[row_index].first_token;
  const StepRow& row = step.rows[first_token];
  const int32_t folded = row.unfolded;
  const int32_t skipped = row.place.drafts_before;
  const int32_t replayed = folded + skipped;  // one of the two is zero
  const int32_t end = replayed + row.place.row_tokens;
  DeltaState& state = layer.states[int64_t{row.slot} * layer.slot_heads + head];
  DeltaKept& kept = layer.kept[int64_t{row.slot} * layer.slot_heads + head];
  StateShare share(state);  // earlier steps wrote it, so it loads while the projection still runs
  WaitForPrevious();

  // Tokens are counted from the end of the state.
  const auto input_of = [&](int32_t index, int part) -> const Bf16* {
    if (index < 0) return state.tail[kDeltaTail + index].parts[part];
    return index < replayed ? kept.inputs[index].parts[part]
                            : ProjectedPart(layer, first_token + index - replayed, part, head);
  };
  for (int32_t first = 0; first < end; first += kWarps) {
    const int32_t own = first + Warp();
    if (own < end) {
#pragma unroll
      for (int part = 0; part < kDeltaParts; ++part) {
        round.parts[Warp()][part][Lane()] =
            Activate(layer, head, part, [&](int back) { return input_of(own - back, part); });
      }
      if (Lane() == 0)
        round.gates[Warp()] = own < replayed ? kept.gates[own] : GatesOf(layer, first_token + own - replayed, head);
    }
    __syncthreads();
    for (int32_t i = 0; i < Min(kWarps, end - first); ++i) {
      const auto& [query, key, value] = round.parts[i];
      share.Update(key, reinterpret_cast<const float*>(value)[share.Dimension()], round.gates[i]);
      if (first + i + 1 == folded) share.Store();
      if (first + i < replayed) continue;
      const float read = share.Read(query);
      if (threadIdx.x % 2 == 0) reinterpret_cast<float*>(round.reads[i])[share.Dimension()] = read;
    }
    __syncthreads();
    if (own >= replayed && own < end)
      WriteOutput(layer, first_token + own - replayed, head, round.reads[Warp()][Lane()]);
  }

  const bool moves_tail = folded > 0 && Warp() < kDeltaTail;
  CarriedInput tail{};
  if (moves_tail) tail = CarriedInput::Load([&](int part) { return input_of(folded - kDeltaTail + Warp(), part); });
  __syncthreads();
  if (moves_tail) tail.Store(state.tail[Warp()]);
  for (int32_t i = Warp(); i < row.place.row_tokens; i += kWarps) {
    CarriedInput::Load([&](int part) { return input_of(replayed + i, part); }).Store(kept.inputs[skipped + i]);
    if (Lane() == 0) kept.gates[skipped + i] = GatesOf(layer, first_token + i, head);
  }
}

}  // namespace

void DecodeDeltaNet(const DeltaLayer& layer, const Step& step, int32_t rows, cudaStream_t stream) {
  const BetweenProducts grid(rows * layer.shape.value_heads);
  Launch(DeltaDecodeKernel, grid.Shape(kThreads, 0), stream, layer, step, grid);
}

}  // namespace sfi::cuda
