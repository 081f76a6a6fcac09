#include "kernels/common/selector_math.h"
#include "kernels/cuda/selector_stages.cuh"

namespace sfi::cuda {
namespace {

// A thread for each run of a chunk, and for those on either side that reach and soft-NMS look at.
constexpr int kNmsRuns = kNmsRadius / kRun;
constexpr int kRunsBefore = kMaxReach / kRun + kNmsRuns;
constexpr int kScoreThreads = kRunsBefore + kSelectorChunk / kRun + kNmsRuns;
static_assert(kNmsRadius % kRun == 0 && kMaxReach % kRun == 0 && kScoreThreads % kWarpSize == 0);

// [index within the run][thread], which is free of bank conflicts.
using Tile = float[kRun][kScoreThreads];

// Averages each score with the largest of the `reach` before it and itself. `tails` has the largest of every run from
// each index on, so a window is the tail of one run, some whole ones, and the head of this thread's.
// kIsLong says that `reach` is at least a run, which spares the branches.
template <bool kIsLong>
__device__ Run Reach(const Run& scores, const Tile& tails, int32_t reach) {
  const uint32_t own = threadIdx.x;
  const uint32_t start = own * kRun - reach;
  const uint32_t last_start_run = (start + kRun - 1) / kRun;
  float between = -INFINITY;
  for (uint32_t run = last_start_run + 1; run < own; ++run) between = fmaxf(between, tails[0][run]);
  const float from_earlier_run = last_start_run < own ? fmaxf(between, tails[0][last_start_run]) : between;
  Run reached;
  float head = -INFINITY;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    head = fmaxf(head, scores[i]);
    float largest = scores[i];
    if (kIsLong || i < reach) {
      const uint32_t run = (start + i) / kRun;
      largest = fmaxf(fmaxf(head, tails[(start + i) % kRun][run]), run < last_start_run ? from_earlier_run : between);
    } else {
#pragma unroll
      for (int j = 0; j < i; ++j) largest = i - j <= reach ? fmaxf(largest, scores[j]) : largest;
    }
    reached[i] = 0.5F * (scores[i] + largest);
  }
  return reached;
}

__device__ Run SoftNms(const Run& scores, const Tile& all, float strength) {
  float running = -INFINITY;
#pragma unroll
  for (int i = 0; i < (2 * kNmsRuns - 1) * kRun; ++i) {
    running = fmaxf(running, all[i % kRun][threadIdx.x + i / kRun + 1 - kNmsRuns]);
  }
  Run largest;
#pragma unroll
  for (int i = kRun - 1; i >= 0; --i) largest[i] = running = fmaxf(running, all[i][threadIdx.x - kNmsRuns]);
  running = -INFINITY;
  Run result;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    running = fmaxf(running, all[i][threadIdx.x + kNmsRuns]);
    result[i] = scores[i] - strength * (fmaxf(largest[i], running) - scores[i]);
  }
  return result;
}

__global__ void __launch_bounds__(kScoreThreads, 4)
    ScoreKernel(const __grid_constant__ SelectorLayer layer, bool has_roots) {
  __shared__ Tile tile;
  const auto position_of = [](const Chunk& chunk) { return chunk.OwnRun() - kRunsBefore * kRun; };
  const auto prepare = [&](const Chunk& chunk) {
    const int32_t position = position_of(chunk);
    const bool exists = position >= 0 && position < chunk.job.EndCandidate() &&
                        position + kRun > chunk.first - kNmsRadius - chunk.job.policy.reach;
    return exists ? RunPrior(layer, chunk.job, position) : RunPrior();
  };
  ForEachChunk(layer, prepare, [&](const Chunk& chunk, const RunPrior& run_prior) {
    const Policy& policy = chunk.job.policy;
    const int32_t position = position_of(chunk);
    const bool exists = run_prior.Exists();
    const Fusion fusion = layer.scratch.fusions[chunk.Entry(0)];
    Run scores = exists ? EvidenceOfRun(layer, chunk, position, has_roots) : Run{};
    const Run prior = exists ? run_prior.OfHead(chunk.head) : Run{};
    __syncthreads();
    float tail = -INFINITY;
#pragma unroll
    for (int i = kRun - 1; i >= 0; --i) {
      scores[i] = exists && position + i >= policy.sink ? fusion.Score(scores[i], prior[i]) : -INFINITY;
      tile[i][threadIdx.x] = tail = fmaxf(tail, scores[i]);
    }
    __syncthreads();
    if (position >= chunk.first - kNmsRadius) {
      scores =
          policy.reach >= kRun ? Reach<true>(scores, tile, policy.reach) : Reach<false>(scores, tile, policy.reach);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kRun; ++i) tile[i][threadIdx.x] = scores[i];
    __syncthreads();
    if (position < chunk.first || position >= chunk.end) return;
    StoreScores(layer, chunk, position, SoftNms(scores, tile, policy.nms), layer.scratch.scores);
  });
}

__device__ Run ScoresOf(const SelectorLayer& layer, const Chunk& chunk, int32_t head) {
  return Run::Load(layer.scratch.scores + PositionOffset(chunk.job, chunk.num_kv_heads, head) + chunk.OwnRun());
}

// Leaves in `spare`, by scratch token, the score of one head that would compete as all of this rank's do together.
__global__ void __launch_bounds__(kSelectorThreads) PoolHeadsKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (chunk.job.policy.exclusivity == 0 || chunk.head > 0 || chunk.OwnRun() >= chunk.end) return;
    Run pooled = ScoresOf(layer, chunk, 0);
    for (int32_t head = 1; head < chunk.num_kv_heads; ++head) {
      const Run other = ScoresOf(layer, chunk, head);
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        pooled[i] = fmaxf(pooled[i], other[i]) + 2 * log1pf(expf(-0.5F * fabsf(pooled[i] - other[i])));
      }
    }
    pooled.Store(layer.scratch.spare + chunk.job.scratch_token + chunk.OwnRun());
  });
}

// The pooled scores of all ranks, with those of replicas counted once.
struct PooledScores {
  const float* scores = nullptr;  // null if this rank has every head
  int64_t stride = 0;
  int32_t count = 0;
};

__global__ void __launch_bounds__(kSelectorThreads)
    ExclusivityKernel(const __grid_constant__ SelectorLayer layer, PooledScores pooled) {
  if (!layer.step.header->any_exclusivity) return;
  ForEachChunk(layer, [&](const Chunk& chunk) {
    const float strength = chunk.job.policy.exclusivity;
    const int32_t position = chunk.OwnRun();
    if (strength == 0 || position >= chunk.end) return;
    Run scores = ScoresOf(layer, chunk, chunk.head);
    Run inverse_shares{};
    for (int32_t rival = 0; rival < (pooled.scores != nullptr ? pooled.count : chunk.num_kv_heads); ++rival) {
      const Run other = pooled.scores != nullptr
                            ? Run::Load(pooled.scores + rival * pooled.stride + chunk.job.scratch_token + position)
                            : ScoresOf(layer, chunk, rival);
#pragma unroll
      for (int i = 0; i < kRun; ++i) inverse_shares[i] += expf(0.5F * (other[i] - scores[i]));
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) scores[i] -= strength * logf(fminf(inverse_shares[i], 1 / kSelectorEpsilon));
    StoreScores(layer, chunk, position, scores, layer.scratch.spare);
  });
}

}  // namespace

void ScoreCandidates(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream) {
  Launch(ScoreKernel, SelectorShape(kScoreThreads), stream, layer, exchanges.sum_over_replicas != nullptr);
  PooledScores pooled;
  if (exchanges.gather_from_ranks != nullptr) {
    Launch(PoolHeadsKernel, SelectorShape(), stream, layer);
    pooled = {exchanges.gather_from_ranks({layer.scratch.spare, static_cast<size_t>(exchanges.scratch_tokens)}),
              exchanges.scratch_tokens * exchanges.replicas, exchanges.ranks / exchanges.replicas};
  }
  Launch(ExclusivityKernel, SelectorShape(), stream, layer, pooled);
}

}  // namespace sfi::cuda
