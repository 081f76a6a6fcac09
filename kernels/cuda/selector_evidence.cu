#include "kernels/common/selector_math.h"
#include "kernels/cuda/decode_attention.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/selector_stages.cuh"

// Evidence needs each query row's softmax over all candidates, so it takes two passes: one for each chunk's share of
// the normaliser, and one for the sum over rows of the square root of the probability. A decode row's logits are in
// memory. A prompt's would take 16 times the room, so both passes compute them.
namespace sfi::cuda {
namespace {

constexpr float kNoLogit = -1e30F;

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

__device__ int32_t GroupSize(const SelectorLayer& layer) { return layer.num_heads / layer.pool.layout.num_kv_heads; }

__device__ float2& RowStats(const SelectorLayer& layer, const Chunk& chunk, int32_t index, int32_t member, int query) {
  return layer.scratch.row_stats[(chunk.Entry(index) * GroupSize(layer) + member) * kPromptQueries + query];
}

// The base-2 logarithm of a row's normaliser. Each run of kLanes lanes shares the work for one row.
template <int kLanes>
__device__ float LogNormaliser(const SelectorLayer& layer, const Chunk& chunk, int32_t member, int query) {
  SoftmaxStats stats;
#pragma unroll 4
  for (int32_t index = Lane() % kLanes; index < chunk.num_chunks; index += kLanes) {
    const float2 part = RowStats(layer, chunk, index, member, query);
    stats.Merge(part.x, part.y);
  }
  stats.MergeLanes<kLanes>();
  return stats.largest + log2f(stats.total);
}

__device__ const float* ChunkLogits(const SelectorLayer& layer, const Chunk& chunk, int32_t member) {
  const SelectorJob& job = chunk.job;
  return layer.logits + job.policy.sink + chunk.first +
         LogitOffset(job.scratch_token, job.length, layer.num_heads, chunk.head * GroupSize(layer) + member);
}

__global__ void __launch_bounds__(kSelectorThreads) DecodeStatsKernel(const __grid_constant__ SelectorLayer layer) {
  constexpr int kMembers = 4;  // whose loads are in flight together
  __shared__ float2 of_warp[kMembers][kSelectorWarps];
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (chunk.IsFromPrompt()) return;
    for (int32_t first = 0; first < GroupSize(layer); first += kMembers) {
      float logits[kMembers][kCandidatesPerThread];
#pragma unroll
      for (int member = 0; member < kMembers; ++member) {
        const int32_t size = first + member < GroupSize(layer) ? chunk.size : 0;
        const float* source = ChunkLogits(layer, chunk, first + member);
#pragma unroll
        for (int i = 0; i < kCandidatesPerThread; ++i)
          logits[member][i] = Strided(i) < size ? source[Strided(i)] : -INFINITY;
      }
      __syncthreads();
#pragma unroll
      for (int member = 0; member < kMembers; ++member) {
        SoftmaxStats stats;
#pragma unroll
        for (const float logit : logits[member]) stats.largest = fmaxf(stats.largest, logit);
#pragma unroll
        for (const float logit : logits[member]) stats.total += Exp2(logit - stats.largest);
        stats.MergeLanes<kWarpSize>();
        if (Lane() == 0) of_warp[member][Warp()] = {stats.largest, stats.total};
      }
      __syncthreads();
      if (threadIdx.x < kMembers && first + threadIdx.x < GroupSize(layer)) {
        SoftmaxStats stats;
        for (const float2 part : of_warp[threadIdx.x]) stats.Merge(part.x, part.y);
        RowStats(layer, chunk, chunk.index, first + threadIdx.x, 0) = {stats.largest, stats.total};
      }
    }
  });
}

// Calls use(candidate, logits) for each run of 8 of a chunk's candidates that this warp has, with the logits of the 16
// prompt queries of one head as MultiplyAdd lays them out; `candidate` is the first of the lane's two.
template <int kHeadDim, typename Element, typename Use>
__device__ void ForEachPromptTile(const SelectorLayer& layer, const Chunk& chunk, int32_t member, Use use) {
  constexpr int kVectors = kHeadDim / 32;
  const float scale = 1.44269504F * rsqrtf(kHeadDim);
  const Bf16* query = layer.queries + int64_t{chunk.job.first_query + Lane() / 4} * layer.query_stride +
                      (chunk.head * GroupSize(layer) + member) * kHeadDim;
  uint4 upper[kVectors];
  uint4 lower[kVectors];
#pragma unroll
  for (int i = 0; i < kVectors; ++i) {
    upper[i] = reinterpret_cast<const uint4*>(query)[i * 4 + Lane() % 4];
    lower[i] = reinterpret_cast<const uint4*>(query + 8 * layer.query_stride)[i * 4 + Lane() % 4];
  }
  for (int32_t first = Warp() * 8; first < chunk.size; first += kSelectorWarps * 8) {
    const int32_t position = chunk.job.policy.sink + chunk.first + Min(first + Lane() / 4, chunk.size - 1);
    const int64_t cell = ContextCell(layer, chunk.job.slot, position, chunk.head);
    const Element* key = layer.pool.Key<Element>(cell, position % kPageTokens);
    uint4 keys[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      if constexpr (kIsFp8<Element>) {
        const TokenScales scales = layer.pool.scales[KvLayout::TagOffset(cell, position % kPageTokens)];
        keys[i] = Fp8ToBf16(reinterpret_cast<const uint2*>(key)[i * 4 + Lane() % 4], PowerOfTwo(scales.key_exponent));
      } else {
        keys[i] = reinterpret_cast<const uint4*>(key)[i * 4 + Lane() % 4];
      }
    }
    float logits[4] = {};
#pragma unroll
    for (int i = 0; i < kVectors; ++i) MultiplyAddVectors(logits, upper[i], lower[i], keys[i]);
    const int32_t candidate = first + Lane() % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) logits[i] = candidate + i % 2 < chunk.size ? logits[i] * scale : -INFINITY;
    use(candidate, logits);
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

// Leaves the sums of square roots in `evidence`. A candidate stays with one lane for all members of the group.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads) PromptRootsKernel(const __grid_constant__ SelectorLayer layer) {
  ForEachChunk(layer, [&](const Chunk& chunk) {
    if (!chunk.IsFromPrompt()) return;
    float* roots = layer.scratch.evidence + chunk.Candidates() + chunk.first;
    for (int32_t member = 0; member < GroupSize(layer); ++member) {
      const float upper = LogNormaliser<4>(layer, chunk, member, Lane() / 4);
      const float lower = LogNormaliser<4>(layer, chunk, member, Lane() / 4 + 8);
      ForEachPromptTile<kHeadDim, Element>(layer, chunk, member, [&](int32_t candidate, const float(&logits)[4]) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const float sum =
              WarpReduce<kWarpSize, 4>(Exp2(0.5F * (logits[i] - upper)) + Exp2(0.5F * (logits[2 + i] - lower)), Add{});
          if (Lane() >= 4 || candidate + i >= chunk.size) continue;
          if (member == 0) {
            roots[candidate + i] = sum;
          } else {
            atomicAdd(&roots[candidate + i], sum);  // so as not to wait for the old value
          }
        }
      });
    }
  });
}

__global__ void __launch_bounds__(kSelectorThreads) EvidenceKernel(const __grid_constant__ SelectorLayer layer) {
  __shared__ float of_warp[kSelectorWarps][kFusionSums];
  ForEachChunk(layer, [&](const Chunk& chunk) {
    float* evidence = layer.scratch.evidence + chunk.Candidates() + chunk.first;
    float* prior = layer.scratch.prior + chunk.Candidates() + chunk.first;
    float key_norms[kCandidatesPerThread];
    float roots[kCandidatesPerThread];
#pragma unroll
    for (int i = 0; i < kCandidatesPerThread; ++i) {
      const int32_t candidate = Min(Strided(i), chunk.size - 1);
      const int32_t position = chunk.job.policy.sink + chunk.first + candidate;
      const int64_t cell = ContextCell(layer, chunk.job.slot, position, chunk.head);
      key_norms[i] = layer.pool.tags[KvLayout::TagOffset(cell, position % kPageTokens)].key_norm;
      roots[i] = chunk.IsFromPrompt() && Strided(i) < chunk.size ? evidence[candidate] : 0.0F;
    }
    for (int32_t member = 0; member < (chunk.IsFromPrompt() ? 0 : GroupSize(layer)); ++member) {
      const float* source = ChunkLogits(layer, chunk, member);
      float logits[kCandidatesPerThread];
#pragma unroll
      for (int i = 0; i < kCandidatesPerThread; ++i) logits[i] = source[Min(Strided(i), chunk.size - 1)];
      const float normaliser = LogNormaliser<kWarpSize>(layer, chunk, member, 0);
#pragma unroll
      for (int i = 0; i < kCandidatesPerThread; ++i) roots[i] += Exp2(0.5F * (logits[i] - normaliser));
    }

    float sums[kFusionSums] = {};
#pragma unroll
    for (int i = 0; i < kCandidatesPerThread; ++i) {
      if (Strided(i) >= chunk.size) break;
      const float f = evidence[Strided(i)] = roots[i] * roots[i];
      const float r = prior[Strided(i)] =
          UnnormalisedPrior(key_norms[i], chunk.first + Strided(i), chunk.num_candidates);
      sums[0] += f;
      sums[1] += r;
      sums[2] += f * f;
      sums[3] += f * r;
      sums[4] += r * r;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFusionSums; ++i) {
      const float sum = WarpReduce(sums[i], Add{});
      if (Lane() == 0) of_warp[Warp()][i] = sum;
    }
    __syncthreads();
    if (threadIdx.x < kFusionSums) {
      float sum = 0;
      for (const auto& parts : of_warp) sum += parts[threadIdx.x];
      layer.scratch.fusion_sums[chunk.Entry(chunk.index) * kFusionSums + threadIdx.x] = sum;
    }
  });
}

}  // namespace

void GatherEvidence(const SelectorLayer& layer, cudaStream_t stream) {
  if (layer.queries != nullptr) {
    WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
      Launch(PromptStatsKernel<kHeadDim, Element>, SelectorShape(), stream, layer);
      Launch(PromptRootsKernel<kHeadDim, Element>, SelectorShape(), stream, layer);
    });
  }
  Launch(DecodeStatsKernel, SelectorShape(), stream, layer);
  Launch(EvidenceKernel, SelectorShape(), stream, layer);
}

}  // namespace sfi::cuda
