#include "kernels/common/selector_math.h"
#include "kernels/cuda/selector_stages.cuh"

// One block chooses for one KV head of one job. The K best runs hold K candidates in the K-th one's bin or above,
// so no run below that bin holds a winner, and the block reads about K runs' scores however long the context is.
namespace sfi::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kWarps = kThreads / kWarpSize;

// One job's and KV head's share of the scratch.
struct Head {
  const LayerJob& job;
  int32_t index;
  float* scores;
  uint16_t* run_bins;
  int32_t* listed_runs;
  int32_t num_runs;

  __device__ PackedTag PackedAt(const SelectorLayer& layer, int32_t place) const {
    const int64_t cell =
        layer.pool.layout.Cell(job.layer, layer.slots.PackedPages(job.slot)[place / kPageTokens], index);
    return layer.pool.tags[KvLayout::TagOffset(cell, place % kPageTokens)].packed;
  }
};

// The share of attention on a view, as a mean over the head's queries. position_of(place) gives a packed token's.
template <typename PositionOf>
__device__ float ShareInView(const SelectorLayer& layer, const Head& head, const FastView& view,
                             PositionOf position_of) {
  const LayerJob& job = head.job;
  const int32_t count = view.packed_tokens + job.length - view.window_start;
  constexpr int kBatch = 5;  // loads in flight
  float held = 0;
  for (int32_t first = threadIdx.x; first < count; first += kBatch * kThreads) {
    int32_t positions[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t place = Min(first + i * kThreads, count - 1);
      positions[i] = place < view.packed_tokens ? position_of(place) : view.window_start + place - view.packed_tokens;
    }
#pragma unroll 2
    for (int32_t query = head.index * GroupSize(layer); query < (head.index + 1) * GroupSize(layer); ++query) {
      const RecordedLogit* logits =
          layer.recorded.logits + LogitOffset(job.scratch_token, job.length, layer.num_heads, query);
      const float normaliser = job.normalisers[query].context;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float weight = Exp2(LogitValue(logits[RecordedPlace(positions[i])]) - normaliser);
        held += first + i * kThreads < count ? weight : 0;
      }
    }
  }
  return BlockReduce<kThreads>(held, Add{}) / GroupSize(layer);
}

// The packed pages still hold the outgoing selection. Returns the head's coverage.
__device__ float AddCoverage(const SelectorLayer& layer, const Head& head) {
  const KvLayout& layout = layer.pool.layout;
  const float share = ShareInView(layer, head, head.job.outgoing,
                                  [&](int32_t place) -> int32_t { return head.PackedAt(layer, place).position; });
  // In fixed point, so that the order of the blocks does not matter.
  if (threadIdx.x == 0) {
    atomicAdd(&layer.step.rows[head.job.row].coverage,
              __float2int_rn(__saturatef(share / (layout.num_kv_heads * layout.num_layers)) * kFullCoverage));
  }
  return share;
}

__device__ void UpdateDrift(const SelectorLayer& layer, const Head& head, const int32_t* chosen, float outgoing_share) {
  const LayerJob& job = head.job;
  const KvLayout& layout = layer.pool.layout;
  __syncthreads();
  const float share = ShareInView(layer, head, ViewOfFastStep(job.policy, job.length, job.length), [&](int32_t place) {
    return place < job.policy.sink ? place : chosen[place - job.policy.sink];
  });
  if (threadIdx.x != 0) return;
  float& drift =
      layer.slots.drifts[(int64_t{job.slot} * layout.num_layers + job.layer) * layout.num_kv_heads + head.index];
  drift = NextDrift(drift, share, outgoing_share);
}

// Raises the scores of the outgoing tokens, and then the bins of their runs.
__device__ void RememberScores(const SelectorLayer& layer, const Head& head) {
  constexpr int kBatch = 3;  // loads in flight
  const Policy& policy = head.job.policy;
  const int32_t end = head.job.outgoing.packed_tokens;
  for (int32_t first = policy.sink; first < end; first += kBatch * kThreads) {
    PackedTag held[kBatch];
    float fresh[kBatch];
    const auto place = [&](int i) { return first + i * kThreads + static_cast<int32_t>(threadIdx.x); };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) held[i] = head.PackedAt(layer, Min(place(i), end - 1));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) fresh[i] = place(i) < end ? head.scores[held[i].position] : 0;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (place(i) < end)
        head.scores[held[i].position] = fmaxf(fresh[i], RememberedScore(held[i].score_code, policy.memory));
    }
    __syncthreads();
    uint16_t bins[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t start = held[i].position / kRun * kRun;
      bins[i] = RunBin(policy.sink, start, Run::Load(head.scores + start));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) head.run_bins[held[i].position / kRun] = bins[i];
    __syncthreads();
  }
}

__shared__ int32_t histogram[kRadixBins];

// One digit of a radix search, over what count() adds to the histogram.
template <typename Count>
__device__ RadixState Narrow(RadixState state, int pass, Count count) {
  for (int bin = threadIdx.x; bin < kRadixBins; bin += kThreads) histogram[bin] = 0;
  __syncthreads();
  count();
  __syncthreads();
  return NarrowRadix<kThreads>(state, pass, [](int bin) { return histogram[bin]; });
}

// Each warp has a stretch of the runs, and all its lanes call visit(run, its bin, the next run's bin) together. Past
// the end the bins are 0.
template <typename Visit>
__device__ void ForEachRunPair(const Head& head, Visit visit) {
  constexpr int kBatch = 16;  // loads in flight
  const int32_t per_warp = RoundUp(CeilDiv(head.num_runs / 2, kWarps), kWarpSize);
  const int32_t end = Min((Warp() + 1) * per_warp, head.num_runs / 2);
  for (int32_t first = Warp() * per_warp; first < end; first += kBatch * kWarpSize) {
    uint32_t pairs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int32_t pair = first + i * kWarpSize + Lane();
      pairs[i] = pair < end ? reinterpret_cast<const uint32_t*>(head.run_bins)[pair] : 0;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i * kWarpSize < end) visit(2 * (first + i * kWarpSize + Lane()), pairs[i] & 0xFFFFU, pairs[i] >> 16);
    }
  }
}

// Lists in ascending order the runs that may hold one of the k best, and returns their number.
__device__ int32_t ListRuns(const Head& head, int32_t k) {
  uint32_t floor = 1;
  if (head.num_runs > k) {
    const auto count_bins = [&] {
      ForEachRunPair(head, [](int32_t, uint32_t bin, uint32_t next) {
        atomicAdd(&histogram[bin], 1);
        atomicAdd(&histogram[next], 1);
      });
    };
    floor = Max(floor, Narrow({0, k}, kRadixPasses - 1, count_bins).key);
  }
  int32_t count = 0;
  ForEachRunPair(head, [&](int32_t, uint32_t bin, uint32_t next) { count += (bin >= floor) + (next >= floor); });
  const PrefixSum counts = BlockPrefixSum<kThreads>(count);
  int32_t* list = head.listed_runs + __shfl_sync(kAllLanes, counts.before, 0);
  ForEachRunPair(head, [&](int32_t run, uint32_t bin, uint32_t next) {
    const uint32_t firsts = __ballot_sync(kAllLanes, bin >= floor);
    const uint32_t seconds = __ballot_sync(kAllLanes, next >= floor);
    const uint32_t below = (1U << Lane()) - 1;
    int32_t place = __popc(firsts & below) + __popc(seconds & below);
    if (bin >= floor) list[place++] = run;
    if (next >= floor) list[place] = run + 1;
    list += __popc(firsts) + __popc(seconds);
  });
  __syncthreads();
  return counts.total;
}

// Calls visit(position, key) for this thread's stretch of the listed runs, in order.
template <typename Visit>
__device__ void ForEachListed(const Head& head, int32_t num_listed, Visit visit) {
  const int32_t per_thread = CeilDiv(num_listed, kThreads);
  const int32_t end = Min(static_cast<int32_t>(threadIdx.x + 1) * per_thread, num_listed);
  constexpr int kBatch = 2;  // runs in flight
  const int32_t sink = head.job.policy.sink;
  int32_t first = threadIdx.x * per_thread;
  int32_t next[kBatch];
  const auto look_up = [&](int32_t from) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) next[i] = from + i < end ? head.listed_runs[from + i] : 0;
  };
  look_up(first);
  for (; first < end; first += kBatch) {
    int32_t positions[kBatch];
    Run runs[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) runs[i] = Run::Load(head.scores + (positions[i] = next[i] * kRun));
    look_up(first + kBatch);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= end) break;
#pragma unroll
      for (int j = 0; j < kRun; ++j) visit(positions[i] + j, ScoreKey(sink, positions[i] + j, runs[i][j]));
    }
  }
}

// Writes the k best positions to `chosen` in ascending order. Of the ties, the earliest are chosen.
__device__ void Choose(const Head& head, int32_t k, int32_t* chosen) {
  const int32_t num_listed = ListRuns(head, k);
  RadixState threshold{0, k};
#pragma unroll 1
  for (int pass = 0; pass < kRadixPasses; ++pass) {
    threshold = Narrow(threshold, pass, [&] {
      ForEachListed(head, num_listed, [&](int32_t, uint32_t key) { CountKey(histogram, key, threshold.key, pass); });
    });
  }
  int32_t above = 0;
  int32_t ties = 0;
  ForEachListed(head, num_listed, [&](int32_t, uint32_t key) {
    above += key > threshold.key ? 1 : 0;
    ties += key == threshold.key ? 1 : 0;
  });
  ties = BlockPrefixSum<kThreads>(ties).before;
  int32_t place = BlockPrefixSum<kThreads>(above).before + Min(ties, threshold.wanted);
  ForEachListed(head, num_listed, [&](int32_t position, uint32_t key) {
    if (key > threshold.key || (key == threshold.key && ties++ < threshold.wanted)) chosen[place++] = position;
  });
}

__global__ void __launch_bounds__(kThreads, 3) ChooseKernel(const __grid_constant__ SelectorLayer layer) {
  const int32_t kv_heads = layer.pool.layout.num_kv_heads;
  const SelectorScratch& scratch = layer.scratch;
  const JobList jobs(layer);
  // In shared memory, since there are few registers.
  alignas(LayerJob) __shared__ char job_bytes[sizeof(LayerJob)];
  auto& job = reinterpret_cast<LayerJob&>(job_bytes);
  for (int32_t item = blockIdx.x; item < jobs.NumJobs() * kv_heads; item += gridDim.x) {
    __syncthreads();
    if (threadIdx.x == 0) job = jobs[item / kv_heads];
    __syncthreads();
    const int64_t offset = PositionOffset(job, kv_heads, item % kv_heads);
    const Head head{job,
                    item % kv_heads,
                    scratch.FinalScores(job.policy) + offset,
                    scratch.run_bins + offset / kRun,
                    scratch.listed_runs + offset / kRun,
                    job.EndCandidate() / kRun};
    const float coverage = job.has_outgoing ? AddCoverage(layer, head) : 0;
    if (job.has_outgoing && job.policy.memory > 0) RememberScores(layer, head);
    const int32_t k = job.policy.NumPacked(job.length) - job.policy.sink;
    int32_t* chosen = scratch.ChosenPositions(job.policy) + offset;
    if (k > 0) Choose(head, k, chosen);
    if (job.has_outgoing && job.adapts) UpdateDrift(layer, head, chosen, coverage);
  }
}

}  // namespace

void ChoosePositions(const SelectorLayer& layer, cudaStream_t stream) {
  Launch(ChooseKernel, HeadwiseShape(kThreads), stream, layer);
}

}  // namespace sfi::cuda
