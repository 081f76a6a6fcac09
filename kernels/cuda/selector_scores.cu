#include "kernels/common/selector_math.h"
#include "kernels/cuda/selector_stages.cuh"

namespace sfi::cuda {
namespace {

constexpr int kRun = 8;  // neighbouring candidates that one thread takes
constexpr int kSpan = kSelectorChunk + 2 * kNmsRadius;
static_assert(kSpan == kRun * kSelectorThreads);

// Scores in shared memory, with a gap after each run so that threads reach their runs in different banks.
struct Tile {
  float padded[(kSpan + kMaxReach) / kRun * (kRun + 1)];

  __device__ float& operator[](int index) { return padded[index + index / kRun]; }
};

// largest[j] = the largest of tile[first + j, first + j + width). The windows share all but their ends.
__device__ void SlidingMax(Tile& tile, int first, int width, float (&largest)[kRun]) {
  if (width < kRun) {
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      largest[j] = -INFINITY;
      for (int i = 0; i < width; ++i) largest[j] = fmaxf(largest[j], tile[first + j + i]);
    }
    return;
  }
  float running = -INFINITY;
#pragma unroll 8
  for (int i = kRun; i < width; ++i) running = fmaxf(running, tile[first + i]);
#pragma unroll
  for (int j = kRun - 1; j >= 0; --j) largest[j] = running = fmaxf(running, tile[first + j]);
  running = -INFINITY;
#pragma unroll
  for (int j = 1; j < kRun; ++j) {
    running = fmaxf(running, tile[first + width + j - 1]);
    largest[j] = fmaxf(largest[j], running);
  }
}

// By the first warp alone: doubles are slow on some GPUs.
__device__ Fusion FuseHead(const SelectorLayer& layer, const Chunk& chunk) {
  float sums[kFusionSums] = {};
  for (int32_t index = Lane(); index < chunk.num_chunks; index += kWarpSize) {
#pragma unroll
    for (int i = 0; i < kFusionSums; ++i) sums[i] += layer.scratch.fusion_sums[chunk.Entry(index) * kFusionSums + i];
  }
#pragma unroll
  for (float& sum : sums) sum = WarpReduce(sum, Add{});
  return Fuse({sums[0], sums[1], sums[2], sums[3], sums[4]}, chunk.job.policy.prior_clip);
}

__global__ void __launch_bounds__(kSelectorThreads) ScoreKernel(const __grid_constant__ SelectorLayer layer) {
  constexpr int kLoads = CeilDiv(kSpan + kMaxReach, kSelectorThreads);
  __shared__ Tile tile;
  __shared__ Fusion fusion;
  ForEachChunk(layer, [&](const Chunk& chunk) {
    const int32_t reach = chunk.job.policy.reach;
    const int32_t span_first = chunk.first - kNmsRadius;
    const auto exists = [&](int32_t candidate) { return candidate >= 0 && candidate < chunk.num_candidates; };
    float2 inputs[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int32_t candidate = span_first - reach + Strided(i);
      const int64_t offset = chunk.Candidates() + candidate;
      const bool wanted = Strided(i) < kSpan + reach && exists(candidate);
      inputs[i] = wanted ? float2{layer.scratch.evidence[offset], layer.scratch.prior[offset]} : float2{};
    }
    if (Warp() == 0) {
      const Fusion fused = FuseHead(layer, chunk);
      if (Lane() == 0) fusion = fused;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (Strided(i) >= kSpan + reach) break;
      tile[Strided(i)] = exists(span_first - reach + Strided(i)) ? fusion.Score(inputs[i].x, inputs[i].y) : -INFINITY;
    }
    __syncthreads();

    // Reach. From here on tile[0] is candidate span_first.
    const int own = threadIdx.x * kRun;
    float scores[kRun];
    SlidingMax(tile, own, reach + 1, scores);
#pragma unroll
    for (int j = 0; j < kRun; ++j) scores[j] = 0.5F * (scores[j] + tile[own + reach + j]);
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kRun; ++j) tile[own + j] = scores[j];
    __syncthreads();

    // Soft-NMS. A job's scratch is a whole number of runs, so the last one may be written whole.
    if (own >= chunk.size) return;
    SlidingMax(tile, own, 2 * kNmsRadius + 1, scores);
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const float score = tile[own + kNmsRadius + j];
      scores[j] = score - chunk.job.policy.nms * (scores[j] - score);
    }
    auto* target = reinterpret_cast<float4*>(layer.scratch.scores + chunk.Candidates() + chunk.first + own);
    target[0] = {scores[0], scores[1], scores[2], scores[3]};
    target[1] = {scores[4], scores[5], scores[6], scores[7]};
  });
}

}  // namespace

void ScoreCandidates(const SelectorLayer& layer, cudaStream_t stream) {
  Launch(ScoreKernel, SelectorShape(), stream, layer);
}

}  // namespace sfi::cuda
