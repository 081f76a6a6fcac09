#include "kernels/common/selector_math.h"
#include "kernels/common/summary.h"
#include "kernels/cuda/selector_stages.cuh"

// Evidence is the square of the sum, over query rows, of the square root of a candidate's probability. Attention has
// left a decode row's logits and normalisers in memory. A prompt's logits would take 16 times the room, so two passes
// compute them: one for each chunk's share of the normalisers, and one for the roots.
namespace sfi::cuda {
namespace {

struct SoftmaxStats {
  float largest = kNoLogit;
  float total = 0;

  __device__ void Merge(float other_largest, float other_total) {
    const float merged = fmaxf(largest, other_largest);
    total = total * Exp2(largest - merged) + other_total * Exp2(other_largest - merged);
    largest = merged;
  }
  template <int kLanes>
  __device__ void MergeLanes() {
    const float merged = WarpReduce<kLanes>(largest, Larger{});
    total = WarpReduce<kLanes>(total * Exp2(largest - merged), Add{});
    largest = merged;
  }
};

__device__ float2& RowStats(const SelectorLayer& layer, const Chunk& chunk, int32_t index, int32_t member, int query) {
  return layer.scratch.prompt_stats[(chunk.Entry(index) * GroupSize(layer) + member) * kPromptQueries + query];
}

// The base-2 logarithm of a row's normaliser. Each four lanes share the work for one row.
__device__ float LogNormaliser(const SelectorLayer& layer, const Chunk& chunk, int32_t member, int query) {
  SoftmaxStats stats;
#pragma unroll 4
  for (int32_t index = Lane() % 4; index < chunk.job.NumChunks(); index += 4) {
    const float2 part = RowStats(layer, chunk, index, member, query);
    stats.Merge(part.x, part.y);
  }
  stats.MergeLanes<4>();
  return stats.largest + log2f(stats.total);
}

// Calls use(position, logits) for each 8 of a chunk's positions that this warp has, with the logits of the 16 prompt
// queries of one head as MultiplyAdd lays them out; `position` is the first of the lane's two.
template <int kHeadDim, typename Element, typename Use>
__device__ void ForEachPromptTile(const SelectorLayer& layer, const Chunk& chunk, int32_t member, Use use) {
  constexpr int kVectors = kHeadDim / 32;
  constexpr int kWarpStride = kSelectorWarps * kPageTokens;
  static_assert(kSelectorChunk <= kWarpSize * kWarpStride, "a lane looks up one of the warp's pages");
  const float scale = 1.44269504F * rsqrtf(kHeadDim);
  const int32_t first = chunk.first + Warp() * kPageTokens;
  const int64_t own_cell = ContextCell(layer, chunk.job, Min(first + Lane() * kWarpStride, chunk.end - 1), chunk.head);
  const Bf16* query = layer.queries + int64_t{chunk.job.first_query + Lane() / 4} * layer.query_stride +
                      (chunk.head * GroupSize(layer) + member) * kHeadDim;
  uint4 upper[kVectors];
  uint4 lower[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    upper[i] = reinterpret_cast<const uint4*>(query)[i * 4 + Lane() % 4];
    lower[i] = reinterpret_cast<const uint4*>(query + 8 * layer.query_stride)[i * 4 + Lane() % 4];
  }
  for (int page = 0; first + page * kWarpStride < chunk.end; ++page) {
    const int64_t cell = __shfl_sync(kAllLanes, own_cell, page);
    uint4 keys[2][kVectors];
#pragma unroll
    for (int i = 0; i < 2 * kVectors; ++i) {
      const int token = i / kVectors * 8 + Lane() / 4;
      const int vector = i % kVectors * 4 + Lane() % 4;
      const Element* key = layer.pool.Key<Element>(cell, token);
      if constexpr (kIsFp8<Element>) {
        const TokenScales scales = layer.pool.scales[KvLayout::TagOffset(cell, token)];
        keys[i / kVectors][i % kVectors] =
            Fp8ToBf16(reinterpret_cast<const uint2*>(key)[vector], PowerOfTwo(scales.key_exponent));
      } else {
        keys[i / kVectors][i % kVectors] = reinterpret_cast<const uint4*>(key)[vector];
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float logits[4] = {};
#pragma unroll
      for (int i = 0; i < kVectors; ++i) MultiplyAddVectors(logits, upper[i], lower[i], keys[half][i]);
      const int32_t position = first + page * kWarpStride + half * 8 + Lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 4; ++i) logits[i] = position + i % 2 >= chunk.job.policy.sink ? logits[i] * scale : -INFINITY;
      use(position, logits);
    }
  }
}

template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads) PromptStatsKernel(const __grid_constant__ SelectorLayer layer) {
  __shared__ float2 of_warp[kSelectorWarps][kPromptQueries];
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (!chunk.IsFromPrompt()) return;
    for (int32_t member = 0; member < GroupSize(layer); ++member) {
      SoftmaxStats stats[2];
      ForEachPromptTile<kHeadDim, Element>(layer, chunk, member, [&](int32_t, const float(&logits)[4]) {
#pragma unroll
        for (int i = 0; i < 4; ++i) stats[i / 2].Merge(logits[i], 1.0F);
      });
      __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        stats[half].MergeLanes<4>();
        if (Lane() % 4 == 0) of_warp[Warp()][half * 8 + Lane() / 4] = {stats[half].largest, stats[half].total};
      }
      __syncthreads();
      if (threadIdx.x < kPromptQueries) {
        SoftmaxStats merged;
        for (const auto& parts : of_warp) merged.Merge(parts[threadIdx.x].x, parts[threadIdx.x].y);
        RowStats(layer, chunk, chunk.index, member, threadIdx.x) = {merged.largest, merged.total};
      }
    }
  });
}

// Leaves the sums of square roots in `roots`. A candidate stays with one lane for all members of the group.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads) PromptRootsKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (!chunk.IsFromPrompt()) return;
    float* roots = layer.scratch.roots + chunk.Offset(0);
    for (int32_t member = 0; member < GroupSize(layer); ++member) {
      const float upper = LogNormaliser(layer, chunk, member, Lane() / 4);
      const float lower = LogNormaliser(layer, chunk, member, Lane() / 4 + 8);
      ForEachPromptTile<kHeadDim, Element>(layer, chunk, member, [&](int32_t position, const float(&logits)[4]) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float sum =
              WarpReduce<kWarpSize, 4>(Exp2(0.5F * (logits[i] - upper)) + Exp2(0.5F * (logits[2 + i] - lower)), Add{});
          if (Lane() >= 4) continue;
          if (member == 0) {
            roots[position + i] = sum;
          } else {
            atomicAdd(&roots[position + i], sum);  // so as not to wait for the old value
          }
        }
      });
    }
  });
}

// Leaves a decode row's sums in `roots` too, for the ranks to add up.
__global__ void __launch_bounds__(kSelectorThreads) DecodeRootsKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (chunk.IsFromPrompt() || chunk.OwnRun() >= chunk.end) return;
    RootsFromAttention(layer, chunk, chunk.OwnRun()).Store(layer.scratch.roots + chunk.Offset(chunk.OwnRun()));
  });
}

__device__ void WeighRun(const SelectorLayer& layer, const Chunk& chunk, const RunPrior& prior, bool has_roots,
                         float (&sums)[kFusionSums]) {
  const int32_t position = chunk.OwnRun();
  const Run r = prior.OfHead(chunk.head);
  const Run f = EvidenceOfRun(layer, chunk, position, has_roots);
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    sums[0] += f[i];
    sums[1] += r[i];
    sums[2] += f[i] * f[i];
    sums[3] += f[i] * r[i];
    sums[4] += r[i] * r[i];
  }
}

__global__ void __launch_bounds__(kSelectorThreads, 4)
    EvidenceKernel(const __grid_constant__ SelectorLayer layer, bool has_roots) {
  const auto prepare = [&](const Chunk& chunk) {
    return chunk.OwnRun() < chunk.end ? RunPrior(layer, chunk.job, chunk.OwnRun()) : RunPrior();
  };
  ForEachChunk(layer, prepare, [&](const Chunk& chunk, const RunPrior& prior) {
    float sums[kFusionSums] = {};
    if (prior.Exists()) WeighRun(layer, chunk, prior, has_roots, sums);
    float* target = layer.scratch.fusion_sums + (chunk.Entry(chunk.index) * kSelectorWarps + Warp()) * kFusionSums;
#pragma unroll
    for (int i = 0; i < kFusionSums; ++i) {
      const float sum = WarpReduce(sums[i], Add{});
      if (Lane() == 0) target[i] = sum;
    }
  });
}

// The summary is made after the logits are gone, so this keeps the run of each of its samples. The whole block calls
// it.
__device__ void KeepSampledRoots(const SelectorLayer& layer, const Chunk& head) {
  const Policy& policy = head.job.policy;
  const int32_t candidates = policy.NumCandidates(head.job.length);
  if (policy.NumSummaries(head.job.length) == 0 || threadIdx.x >= NumSummarySamples(candidates)) return;
  const int32_t position = (policy.sink + SampledCandidate(threadIdx.x, candidates)) / kRun * kRun;
  RootsFromAttention(layer, head, position).Store(layer.scratch.roots + head.Offset(position));
}

// One block adds up the sums of one KV head of one job.
__global__ void __launch_bounds__(kSelectorThreads)
    FusionKernel(const __grid_constant__ SelectorLayer layer, bool has_roots) {
  const JobList jobs(layer);
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  for (int32_t item = blockIdx.x; item < jobs.NumJobs() * kv_heads; item += gridDim.x) {
    const Chunk head{.job = jobs[item / kv_heads], .head = item % kv_heads, .num_kv_heads = kv_heads};
    if (head.job.NumChunks() == 0) continue;
    if (!has_roots && !head.IsFromPrompt()) KeepSampledRoots(layer, head);
    float sums[kFusionSums] = {};
#pragma unroll 3
    for (int32_t part = threadIdx.x; part < head.job.NumChunks() * kSelectorWarps; part += kSelectorThreads) {
      const int64_t entry = head.Entry(part / kSelectorWarps) * kSelectorWarps + part % kSelectorWarps;
#pragma unroll
      for (int i = 0; i < kFusionSums; ++i) sums[i] += layer.scratch.fusion_sums[entry * kFusionSums + i];
    }
#pragma unroll
    for (float& sum : sums) sum = BlockReduce<kSelectorThreads>(sum, Add{});
    if (threadIdx.x != 0) continue;
    layer.scratch.fusions[head.Entry(0)] =
        Fuse({sums[0], sums[1], sums[2], sums[3], sums[4]}, head.job.policy.prior_clip);
  }
}

}  // namespace

void GatherEvidence(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream) {
  if (layer.queries != nullptr) {
    WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
      Launch(PromptStatsKernel<kHeadDim, Element>, SelectorShape(), stream, layer);
      Launch(PromptRootsKernel<kHeadDim, Element>, SelectorShape(), stream, layer);
    });
  }
  const bool shared = exchanges.sum_over_replicas != nullptr;
  if (shared) {
    Launch(DecodeRootsKernel, SelectorShape(), stream, layer);
    exchanges.sum_over_replicas(
        {layer.scratch.roots, static_cast<size_t>(exchanges.scratch_tokens * layer.pool.layout.num_kv_heads)});
  }
  Launch(EvidenceKernel, SelectorShape(), stream, layer, shared);
  Launch(FusionKernel, HeadwiseShape(kSelectorThreads), stream, layer, shared);
}

}  // namespace sfi::cuda
