#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/echo.h"
#include "kernels/cuda/instructions.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kLaneTokens = kEchoWarpTokens / kWarpSize;
constexpr int kMaskThreadsPerBuffer = 16;
constexpr int kEndBits = 26;  // a match is (length, end) in one word, so that larger means better

__device__ StepRow& FirstToken(const Step& step, int32_t row) { return step.rows[step.spans[row].first_token]; }

__device__ bool HasEcho(const Step& step, int32_t row) {
  return row < step.header->num_decode_rows && FirstToken(step, row).echo_entries > 0;
}

struct Phrase {
  int32_t tokens[kPhraseTokens];

  // A phrase that would start before `begin` matches nothing.
  __device__ static Phrase EndingAt(const int32_t* text, int32_t end, int32_t begin) {
    Phrase phrase;
#pragma unroll
    for (int i = 0; i < kPhraseTokens; ++i) phrase.tokens[i] = end - i >= begin ? text[end - i] : -2;
    return phrase;
  }
  __device__ uint32_t Hash() const {
    uint32_t hash = 0;
#pragma unroll
    for (const int32_t token : tokens) hash = hash * 0x9E3779B1U + token;
    return hash;
  }
  __device__ Phrase OfLane(int lane) const {
    Phrase theirs;
#pragma unroll
    for (int i = 0; i < kPhraseTokens; ++i) theirs.tokens[i] = __shfl_sync(kAllLanes, tokens[i], lane);
    return theirs;
  }
  __device__ bool operator==(const Phrase& other) const {
    bool same = true;
#pragma unroll
    for (int i = 0; i < kPhraseTokens; ++i) same &= tokens[i] == other.tokens[i];
    return same;
  }
};

// Adds a warp's share of the context, which is `staged` and starts at position `first`, to the row's `phrases`.
__device__ void CountPhrases(const int32_t* tokens, int32_t length, const int32_t* staged, int32_t first,
                             PhraseCount* phrases) {
  static_assert(kTrailTokens == kWarpSize, "a lane holds each of the latest phrases");
  const auto staged_at = [staged](int i) { return Phrase::EndingAt(staged, i * kWarpSize + Lane(), -kWarpSize); };
  const Phrase own = Phrase::EndingAt(tokens, length - 1 - Lane(), 0);
  const uint32_t own_hash = own.Hash();
  uint32_t hashes[kLaneTokens];
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) hashes[i] = staged_at(i).Hash();
#pragma unroll 4
  for (int back = 0; back < kTrailTokens; ++back) {
    const uint32_t hash = __shfl_sync(kAllLanes, own_hash, back);
    bool may_occur = false;
#pragma unroll
    for (const uint32_t other : hashes) may_occur |= other == hash;
    if (!__any_sync(kAllLanes, may_occur)) continue;

    const Phrase wanted = own.OfLane(back);
    uint32_t count = 0;
    uint32_t latest = 0;
    uint32_t sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      if (hashes[i] != hash || staged_at(i) != wanted) continue;
      ++count;
      sum += latest = first + i * kWarpSize + Lane();
    }
    const PhraseCount found{__reduce_add_sync(kAllLanes, count), __reduce_max_sync(kAllLanes, latest),
                            __reduce_add_sync(kAllLanes, sum)};
    if (Lane() != 0) continue;
    atomicAdd(&phrases[back].count, found.count);
    atomicMax(&phrases[back].latest_end, found.latest_end);
    atomicAdd(&phrases[back].sum_of_ends, found.sum_of_ends);
  }
}

__global__ void __launch_bounds__(kThreads) ScanKernel(Slots slots, Step step, EchoScratch scratch) {
  static_assert(kMaxEchoMatch == kWarpSize, "one lane compares each token of a match");
  LetNextStart();
  if (!HasEcho(step, blockIdx.y)) return;
  const StepRow row = FirstToken(step, blockIdx.y);
  const int32_t first = (blockIdx.x * kWarps + Warp()) * kEchoWarpTokens;
  if (first >= row.window_start) return;

  // The warp's tokens, after the 32 that precede them.
  __shared__ int32_t staged[kWarps][kWarpSize + kEchoWarpTokens];
  const int32_t* tokens = slots.Tokens(row.slot);
  const int32_t recent = Lane() < row.length ? tokens[row.length - 1 - Lane()] : -2;
  int32_t own[kLaneTokens + 1];
#pragma unroll
  for (int i = 0; i <= kLaneTokens; ++i) {
    const int32_t position = first + (i - 1) * kWarpSize + Lane();
    own[i] = position >= 0 && position < row.window_start ? tokens[position] : -1;
  }
#pragma unroll
  for (int i = 0; i <= kLaneTokens; ++i) staged[Warp()][i * kWarpSize + Lane()] = own[i];
  __syncwarp();

  if (row.trail_entries > 0) {
    CountPhrases(tokens, row.length, staged[Warp()] + kWarpSize, first, scratch.phrases + blockIdx.y * kTrailTokens);
  }

  const int32_t current = __shfl_sync(kAllLanes, recent, 0);
  uint32_t matches[kLaneTokens] = {};
#pragma unroll
  for (int i = 0; i < kLaneTokens; ++i) {
    for (uint32_t ends = __ballot_sync(kAllLanes, own[i + 1] == current); ends != 0; ends &= ends - 1) {
      const int owner = __ffs(ends) - 1;
      const int32_t offset = i * kWarpSize + owner;
      const uint32_t differs = __ballot_sync(kAllLanes, staged[Warp()][kWarpSize + offset - Lane()] != recent);
      const uint32_t length = differs == 0 ? kMaxEchoMatch : __ffs(differs) - 1;
      if (Lane() == owner) matches[i] = length << kEndBits | (first + offset);
    }
  }

  __shared__ uint32_t kept[kWarps][kMaxEchoPages];
  int32_t count = 0;
  for (uint32_t previous = UINT32_MAX; count < row.echo_entries; ++count) {
    uint32_t best = 0;
#pragma unroll
    for (const uint32_t match : matches) best = match < previous ? Max(best, match) : best;
    previous = __reduce_max_sync(kAllLanes, best);
    if (previous == 0) break;
    if (Lane() == 0) kept[Warp()][count] = previous;
  }
  if (count == 0) return;
  __syncwarp();
  const int32_t start = __shfl_sync(kAllLanes, Lane() == 0 ? atomicAdd(&scratch.counts[blockIdx.y], count) : 0, 0);
  uint32_t* list = scratch.matches + blockIdx.y * EchoScratch::MatchesPerRow(slots.max_tokens) + start;
  for (int32_t i = Lane(); i < count; i += kWarpSize) list[i] = kept[Warp()][i];
}

__global__ void __launch_bounds__(kThreads) PickKernel(Slots slots, Step step, EchoScratch scratch) {
  static_assert(kMaxEchoPages <= kThreads, "thread i keeps page i");
  LetNextStart();
  const bool has_echo = HasEcho(step, blockIdx.x);
  const StepRow row = has_echo ? FirstToken(step, blockIdx.x) : StepRow{};
  WaitForPrevious();
  if (!has_echo) return;
  const uint32_t* list = scratch.matches + blockIdx.x * EchoScratch::MatchesPerRow(slots.max_tokens);
  const int32_t num_matches = scratch.counts[blockIdx.x];

  int32_t own_page = -1;
  int32_t found = 0;
  const auto take = [&](int32_t position, int32_t most) {
    if (position < 0 || position >= row.window_start || found >= most) return;
    if (__syncthreads_or(own_page == position / kPageTokens)) return;
    if (threadIdx.x == found++) own_page = position / kPageTokens;
  };

  static_assert(kRareOccurrences == 2, "the latest end and the sum give two");
  PhraseCount* phrases = scratch.phrases + blockIdx.x * kTrailTokens;
  const PhraseCount own = phrases[Lane()];
  // The phrases of a copied passage mostly lead to the pages of the one before.
  const int32_t latest = own.latest_end / kPageTokens;
  const int32_t earlier = own.count == 2 ? (own.sum_of_ends - own.latest_end) / kPageTokens : latest;
  const bool is_rare = own.count > 0 && own.count <= kRareOccurrences;
  const uint32_t alike = __match_any_sync(kAllLanes, is_rare ? int64_t{latest} << 32 | earlier : -1);
  for (uint32_t left = __ballot_sync(kAllLanes, is_rare && __ffs(alike) - 1 == Lane());
       left != 0 && found < row.trail_entries; left &= left - 1) {
    for (const int32_t own_first : {latest, earlier}) {
      const int32_t page = __shfl_sync(kAllLanes, own_first, __ffs(left) - 1);
      for (int32_t i = 0; i < kPagesPerOccurrence; ++i) take((page + i) * kPageTokens, row.trail_entries);
    }
  }

  uint32_t previous = UINT32_MAX;
  for (int32_t rank = 0; rank < row.echo_entries && found < row.echo_entries; ++rank) {
    uint32_t best = 0;
    for (int32_t i = threadIdx.x; i < num_matches; i += kThreads) best = list[i] < previous ? Max(best, list[i]) : best;
    previous = BlockReduce<kThreads>(best, Larger{});
    if (previous == 0) break;
    const auto end = static_cast<int32_t>(previous & ((1U << kEndBits) - 1));
    for (const int32_t position : {end + 1, end - 4, end + 3 + row.place.row_tokens}) take(position, row.echo_entries);
  }
  __syncthreads();
  if (threadIdx.x < kTrailTokens) phrases[threadIdx.x] = {};
  if (threadIdx.x < row.echo_entries) {
    step.EchoPages(blockIdx.x)[threadIdx.x] = Max(own_page, 0);
    step.EchoPoolPages(blockIdx.x)[threadIdx.x] = slots.ContextPages(row.slot)[Max(own_page, 0)];
  }
  if (threadIdx.x == 0) {
    FirstToken(step, blockIdx.x).echo_found = found;
    scratch.counts[blockIdx.x] = 0;
  }
}

// One thread for each row, layer, KV head and echo entry, up to kMaskThreadsPerBuffer entries at a time.
__global__ void __launch_bounds__(kThreads) MaskKernel(Slots slots, Step step, KvPool pool) {
  const KvLayout& layout = pool.layout;
  const int32_t buffer = (blockIdx.x * kThreads + threadIdx.x) / kMaskThreadsPerBuffer;
  const bool active = HasEcho(step, blockIdx.y) && buffer < layout.num_layers * layout.num_kv_heads;
  const int32_t layer = buffer / layout.num_kv_heads;
  const int32_t head = buffer % layout.num_kv_heads;
  const StepRow row = active ? FirstToken(step.OfLayer(layer), blockIdx.y) : StepRow{};
  const int32_t num_pages = PagesFor(row.packed_tokens);
  const auto tags_of = [&](int32_t index) {
    return pool.tags + KvLayout::TagOffset(layout.Cell(layer, slots.PackedPages(row.slot)[index], head), 0);
  };
  // The searches below are chains of dependent loads, so bring what they read close while the pages are being picked.
  for (int32_t index = threadIdx.x % kMaskThreadsPerBuffer; index < num_pages; index += kMaskThreadsPerBuffer) {
    PrefetchToL2(tags_of(index));
  }
  WaitForPrevious();
  if (!active) return;

  const int32_t found = FirstToken(step, blockIdx.y).echo_found;
  for (int32_t entry = threadIdx.x % kMaskThreadsPerBuffer; entry < row.echo_entries; entry += kMaskThreadsPerBuffer) {
    const int32_t start = step.EchoPages(blockIdx.y)[entry] * kPageTokens;
    uint32_t held = 0;
    // Packed positions ascend, so those of one context page lie in at most two packed pages.
    const int32_t first = LastAtMost(num_pages, start, [&](int32_t index) { return tags_of(index)->packed.position; });
    for (int32_t index = first; index < Min(first + 2, num_pages); ++index) {
      const TokenTag* tags = tags_of(index);
#pragma unroll
      for (int32_t token = 0; token < kPageTokens; ++token) {
        const auto offset = static_cast<uint32_t>(tags[token].packed.position - start);
        if (index * kPageTokens + token < row.packed_tokens && offset < kPageTokens) held |= 1U << offset;
      }
    }
    step.EchoMasks(layout, blockIdx.y, layer, head)[entry] = entry < found ? static_cast<uint16_t>(~held) : 0;
  }
}

}  // namespace

void FindEchoPages(const Slots& slots, const Step& step, const EchoScratch& scratch, int32_t max_rows,
                   cudaStream_t stream) {
  SFI_CHECK(slots.max_tokens <= 1 << kEndBits);
  Launch(ScanKernel, {dim3(CeilDiv(slots.max_tokens, kWarps * kEchoWarpTokens), max_rows), kThreads}, stream, slots,
         step, scratch);
  Launch(PickKernel, {dim3(max_rows), kThreads, 0, Start::kEarly}, stream, slots, step, scratch);
}

void MaskEchoPages(const Slots& slots, const Step& step, const KvPool& pool, int32_t max_rows, cudaStream_t stream) {
  const int32_t threads = pool.layout.num_layers * pool.layout.num_kv_heads * kMaskThreadsPerBuffer;
  Launch(MaskKernel, {dim3(CeilDiv(threads, kThreads), max_rows), kThreads, 0, Start::kEarly}, stream, slots, step,
         pool);
}

}  // namespace sfi::cuda
