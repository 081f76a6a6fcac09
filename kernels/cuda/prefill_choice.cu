#include <cuda_fp16.h>

#include <algorithm>

#include "kernels/common/head_size.h"
#include "kernels/cuda/instructions.cuh"
#include "kernels/cuda/prefill_choice.h"
#include "kernels/cuda/radix_select.cuh"

namespace sfi::cuda {
namespace {

constexpr int kProbes = kQueryBlockPages;
constexpr float kLargestHalf = 65504;

struct Round {
  SparseSpan span;
  int32_t first_block;
  int32_t num_blocks;
  int32_t num_pages;  // up to the end of its last block
  int32_t group;
};

// A warp keeps its probes in registers, and the thread block's warps share the keys, four pages at a time.
constexpr int kStepPages = 4;
constexpr int kProbeThreads = kStepPages * kWarpSize;
constexpr int kQuads = kWarpSize / 4;

template <int kHeadDim>
struct ProbeShape {
  static constexpr int kTiles = kHeadDim > 128 ? 2 : 4;  // of 16 probes; each gives a quad of lanes two
  static constexpr int kQuadsPerHead = kProbes / (2 * kTiles);
  static constexpr int kHeads = kStepPages * kQuads / kQuadsPerHead;  // of blocks, in a thread block
  static constexpr int kKeyBytes = kHeadDim * sizeof(Bf16) + 64;      // padded, so that two keys use different banks
  static constexpr int kPageBytes = kPageTokens * kKeyBytes;
  static constexpr int kStageBytes = kStepPages * kPageBytes;
};

// The grid is [heads of blocks][runs of pages][KV head]. The keys of a product are two from each page, in such an order
// that all of a lane's logits are of one page. So their largest needs no exchange between lanes.
template <int kHeadDim>
__global__ void __launch_bounds__(kProbeThreads, 2)
    ProbeKernel(Round round, KvLayout layout, PrefillOperands operands, int32_t run_pages, ProbeLogits* logits) {
  using Shape = ProbeShape<kHeadDim>;
  constexpr int kTiles = Shape::kTiles;
  constexpr int kSlices = kHeadDim / 32;
  extern __shared__ uint4 stages[];
  const int quad = Lane() / 4;
  const int in_quad = Lane() % 4;
  const int32_t kv_head = blockIdx.z;
  const int32_t num_heads = round.num_blocks * round.group;
  const int32_t block_head = blockIdx.x * Shape::kHeads + (Warp() * kQuads + quad) / Shape::kQuadsPerHead;
  const int first_pair = quad % Shape::kQuadsPerHead * kTiles;
  const bool is_live = block_head < num_heads;
  const bool warp_is_live = __any_sync(kAllLanes, is_live);

  const int32_t begin = blockIdx.y * run_pages;
  const int32_t end = min(begin + run_pages, round.num_pages);
  const auto page_at = [&](int32_t first) {
    return first < end ? operands.page_table[round.span.first_page + first + Warp()] : 0;
  };
  const auto copy_keys = [&](int32_t page, int stage) {
    constexpr int kKeyVectors = kHeadDim / 8;
    const Bf16* keys = operands.layer_elements + layout.KeyOffset(layout.Cell(0, page, kv_head), 0);
    const uint32_t target = SharedAddress(stages) + stage * Shape::kStageBytes + Warp() * Shape::kPageBytes;
#pragma unroll
    for (int i = 0; i < kPageTokens * kKeyVectors / kWarpSize; ++i) {
      const int vector = i * kWarpSize + Lane();
      CopyAsync(target + vector / kKeyVectors * Shape::kKeyBytes + vector % kKeyVectors * 16, keys + vector * 8, true);
    }
    CommitCopies();
  };
  copy_keys(page_at(begin), 0);
  int32_t next_page = page_at(begin + kStepPages);

  uint4 probes[2 * kTiles][kSlices];
#pragma unroll
  for (int i = 0; i < 2 * kTiles; ++i) {
    const int64_t token = round.span.first_token + (round.first_block + block_head / round.group) * kQueryBlockTokens +
                          (2 * first_pair + i + 1) * kPageTokens - 1;
    const auto* query = reinterpret_cast<const uint4*>(operands.queries + token * operands.query_stride +
                                                       (kv_head * round.group + block_head % round.group) * kHeadDim);
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) probes[i][slice] = is_live ? query[4 * slice + in_quad] : uint4{};
  }

  ProbeLogits* own_logits = logits + (int64_t{kv_head} * num_heads + block_head) * round.num_pages + in_quad;
  int stage = 0;
  for (int32_t first = begin; first < end; first += kStepPages, stage ^= 1) {
    WaitForWarpCopies<0>();
    __syncthreads();
    if (first + kStepPages < end) copy_keys(next_page, stage ^ 1);
    next_page = page_at(first + 2 * kStepPages);
    if (!warp_is_live) continue;

    const uint32_t own_keys = SharedAddress(stages) + stage * Shape::kStageBytes + quad / 2 * Shape::kPageBytes +
                              quad % 2 * Shape::kKeyBytes + in_quad * 16;
    float largest[2 * kTiles];
#pragma unroll
    for (float& value : largest) value = kNoLogit;
#pragma unroll
    for (int token = 0; token < kPageTokens; token += 2) {
      float sums[kTiles][4] = {};
#pragma unroll
      for (int slice = 0; slice < kSlices; ++slice) {
        const auto key = LoadShared<uint4>(own_keys + token * Shape::kKeyBytes + slice * 64);
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          MultiplyAddVectors(sums[tile], probes[2 * tile][slice], probes[2 * tile + 1][slice], key);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        largest[i] = fmaxf(largest[i], fmaxf(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]));
      }
    }
    const auto scaled = [&](int i) {
      return fminf(fmaxf(largest[i] * (kSoftmaxScale<kHeadDim> * kLog2E), -kLargestHalf), kLargestHalf);
    };
    struct alignas(4 * kTiles) Pairs {
      uint32_t of_tile[kTiles];
    } pairs;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) pairs.of_tile[tile] = PackHalves(scaled(2 * tile), scaled(2 * tile + 1));
    if (is_live) *reinterpret_cast<Pairs*>(own_logits[first].pairs + first_pair) = pairs;
  }
}

constexpr int kChoiceThreads = 1024;

// Calls use(probe, logit) for each probe that can see the page.
template <typename Use>
__device__ __forceinline__ void ForEachProbe(const ProbeLogits* logits, int32_t page, int32_t pages_before, Use use) {
  const ProbeLogits loaded = logits[page];
#pragma unroll
  for (int probe = 0; probe < kProbes; ++probe) {
    const float logit = __half2float(__ushort_as_half(loaded.pairs[probe / 2] >> probe % 2 * 16));
    if (page <= pages_before + probe) use(probe, logit);
  }
}

// Adds one head's softmaxes to the candidates' scores. A thread keeps to the same pages in every call.
__device__ void AddScores(const ProbeLogits* logits, int32_t pages_before, bool is_first, float* scores) {
  float tops[kProbes];
  float weights[kProbes] = {};
#pragma unroll
  for (float& top : tops) top = kNoLogit;
  for (int32_t page = threadIdx.x; page < pages_before + kProbes; page += kChoiceThreads) {
    ForEachProbe(logits, page, pages_before, [&](int probe, float logit) { tops[probe] = fmaxf(tops[probe], logit); });
  }
#pragma unroll
  for (float& top : tops) top = BlockReduce<kChoiceThreads>(top, Larger());
  for (int32_t page = threadIdx.x; page < pages_before + kProbes; page += kChoiceThreads) {
    ForEachProbe(logits, page, pages_before,
                 [&](int probe, float logit) { weights[probe] += Exp2(logit - tops[probe]); });
  }
#pragma unroll
  for (float& weight : weights) weight = 1 / BlockReduce<kChoiceThreads>(weight, Add());
  for (int32_t page = threadIdx.x; page < pages_before; page += kChoiceThreads) {
    float score = is_first ? 0 : scores[page];
    ForEachProbe(logits, page, pages_before,
                 [&](int probe, float logit) { score += weights[probe] * Exp2(logit - tops[probe]); });
    scores[page] = score;
  }
}

// Which of the candidates' scores are among the `count` highest.
__device__ RadixState FindThreshold(const float* scores, int32_t end, int32_t count) {
  __shared__ int32_t histogram[kRadixBins];
  RadixState state{0, count};
  for (int pass = 0; pass < kRadixPasses; ++pass) {
    for (int bin = threadIdx.x; bin < kRadixBins; bin += kChoiceThreads) histogram[bin] = 0;
    __syncthreads();
    for (int32_t page = kSinkPages + threadIdx.x; page < end; page += kChoiceThreads) {
      CountKey(histogram, OrderedKey(scores[page]), state.key, pass);
    }
    __syncthreads();
    state = NarrowRadix<kChoiceThreads>(state, pass, [](int bin) { return histogram[bin]; });
  }
  return state;
}

// The grid is [block of the round][KV head].
__global__ void __launch_bounds__(kChoiceThreads)
    ChoiceKernel(Round round, const int32_t* page_table, ChoiceScratch scratch) {
  const SparseSpan& span = round.span;
  const int32_t block = round.first_block + blockIdx.x;
  const int64_t task = blockIdx.y * gridDim.x + blockIdx.x;
  const int32_t pages_before = span.blocks.PagesBefore(block);
  const int32_t end = span.blocks.CandidatesEnd(block);
  const int32_t count = span.blocks.NumChosen(block);
  const int32_t* context = page_table + span.first_page;
  int32_t* list = scratch.lists + int64_t{blockIdx.y} * span.HeadPages() + block * span.ListPages();
  if (threadIdx.x < kSinkPages) list[threadIdx.x] = context[threadIdx.x];
  if (threadIdx.x < kLocalPages + kQueryBlockPages) list[kSinkPages + count + threadIdx.x] = context[end + threadIdx.x];
  if (count == 0) return;

  float* scores = scratch.scores + task * round.num_pages;
  for (int32_t member = 0; member < round.group; ++member) {
    AddScores(scratch.logits + (task * round.group + member) * round.num_pages, pages_before, member == 0, scores);
  }
  const RadixState threshold = FindThreshold(scores, end, count);
  // In ascending order, so that blocks that run together meet in L2. Of equal scores, the earliest are taken.
  int32_t above = 0;
  int32_t equal = 0;
  for (int32_t first = kSinkPages; first < end; first += kChoiceThreads) {
    const int32_t page = first + threadIdx.x;
    const uint32_t key = page < end ? OrderedKey(scores[page]) : 0;
    const bool is_above = key > threshold.key;
    const bool is_equal = page < end && key == threshold.key;
    const PrefixSum both = BlockPrefixSum<kChoiceThreads>(is_above + (is_equal << 16));
    const int32_t equal_before = equal + (both.before >> 16);
    if (is_above || (is_equal && equal_before < threshold.wanted)) {
      list[kSinkPages + above + (both.before & 0xFFFF) + min(equal_before, threshold.wanted)] = context[page];
    }
    above += both.total & 0xFFFF;
    equal += both.total >> 16;
  }
}

template <int kHeadDim>
void Probe(const Round& round, const KvLayout& layout, const PrefillOperands& operands, ProbeLogits* logits,
           cudaStream_t stream) {
  using Shape = ProbeShape<kHeadDim>;
  const int32_t columns = CeilDiv(round.num_blocks * round.group, Shape::kHeads);
  const int32_t runs = std::max(2 * Gpu().multiprocessors / (columns * layout.num_kv_heads), 1);  // one wave
  const int32_t run_pages = RoundUp(CeilDiv(round.num_pages, runs), kStepPages);
  Launch(
      ProbeKernel<kHeadDim>,
      {dim3(columns, CeilDiv(round.num_pages, run_pages), layout.num_kv_heads), kProbeThreads, 2 * Shape::kStageBytes},
      stream, round, layout, operands, run_pages, logits);
}

}  // namespace

std::vector<PrefillSpan> SparseSpan::BlockSpans() const {
  std::vector<PrefillSpan> spans;
  for (int32_t block = 0; block < blocks.count(); ++block) {
    spans.push_back({block * ListPages(), first_token + block * kQueryBlockTokens, kQueryBlockTokens,
                     blocks.PagesRead(block) * kPageTokens + kQueryBlockTokens});
  }
  return spans;
}

int32_t ChoiceScratch::RoundBlocks(int32_t max_blocks, int32_t max_context_pages) {
  constexpr int32_t kMostBlocks = 16;
  constexpr int32_t kMostPages = 1 << 17;  // 2 MiB for each query head
  return std::min({max_blocks, kMostBlocks, std::max(kMostPages / max_context_pages, 1)});
}

void ChoosePages(const PrefillShape& shape, const SparseSpan& span, const PrefillOperands& operands,
                 const ChoiceScratch& scratch, cudaStream_t stream) {
  const KvLayout& layout = shape.layout;
  for (int32_t first = 0; first < span.blocks.count(); first += scratch.round_blocks) {
    const int32_t count = std::min(scratch.round_blocks, span.blocks.count() - first);
    const Round round{span, first, count, span.blocks.PagesBefore(first + count), shape.group_size()};
    WithHeadDim<kMaxSparseHeadDim>(
        layout.head_dim, [&]<int32_t kHeadDim>() { Probe<kHeadDim>(round, layout, operands, scratch.logits, stream); });
    Launch(ChoiceKernel, {dim3(count, layout.num_kv_heads), kChoiceThreads}, stream, round, operands.page_table,
           scratch);
  }
}

}  // namespace sfi::cuda
