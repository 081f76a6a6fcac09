#include "kernels/cuda/prefill_attention.h"

#include <algorithm>

#include "kernels/common/head_size.h"
#include "kernels/cuda/prefill_kernels.h"
#include "kernels/cuda/prefill_merge.h"

namespace sfi::cuda {
namespace {

#ifdef SFI_WITH_HOPPER
constexpr bool HasHopperKernel(int32_t head_dim) { return head_dim <= 256; }
#else
constexpr bool HasHopperKernel(int32_t /*head_dim*/) { return false; }
#endif

constexpr int32_t kSplitWords = sizeof(SplitChunk) / sizeof(int32_t);

// The tiles that run at once.
int32_t WaveTiles(PrefillKernel kernel) { return Gpu().multiprocessors * (kernel == PrefillKernel::kHopper ? 1 : 2); }

void RunPass(const PrefillLaunch& launch, cudaStream_t stream) {
  WithHeadDim(launch.shape.layout.head_dim, [&]<int32_t kHeadDim>() {
    if constexpr (HasHopperKernel(kHeadDim)) {
      if (launch.shape.kernel == PrefillKernel::kHopper) return RunHopperPrefill<kHeadDim>(launch, stream);
    }
    RunPortablePrefill<kHeadDim>(launch, stream);
  });
}

}  // namespace

PrefillKernel BestPrefillKernel(int32_t head_dim) {
  return HasHopperKernel(head_dim) && Gpu().code_architecture == 90 ? PrefillKernel::kHopper : PrefillKernel::kPortable;
}

PrefillSchedule SchedulePrefill(const PrefillShape& shape, std::span<const PrefillSpan> spans) {
  const SplitSpans split = SplitPrefixes(shape, spans, WaveTiles(shape.kernel));
  PrefillSchedule schedule{.num_splits = static_cast<int32_t>(split.splits.size()),
                           .first_token = spans.front().first_token};
  std::vector<int32_t>& words = schedule.words;
  schedule.chunks = ListTiles(shape, split.chunks, /*causal=*/true, words);
  if (!split.pieces.empty()) schedule.pieces = ListTiles(PieceShape(shape), split.pieces, /*causal=*/false, words);
  for (const SplitChunk& chunk : split.splits) {
    words.insert(words.end(), {chunk.first_token, chunk.num_tokens, chunk.first_row, chunk.num_pieces});
    schedule.most_split_tokens = std::max(schedule.most_split_tokens, chunk.num_tokens);
  }
  return schedule;
}

// Each span may have a schedule to itself.
int64_t MaxPrefillScheduleWords(const PrefillShape& shape, int32_t max_spans, int32_t max_tokens) {
  const int64_t chunk_tiles =
      (int64_t{max_tokens} / PortableTileRows(shape.layout.head_dim) + max_spans + 1) * shape.num_heads;
  const int64_t piece_tiles = int64_t{max_spans} * kMostPieceWaves * WaveTiles(shape.kernel);
  return kHopperColumns * (chunk_tiles + piece_tiles) +
         int64_t{max_spans} * (2 * (Gpu().multiprocessors + 1) + kSplitWords);
}

int64_t PrefillScratch::MaxPieceVectors(const PrefillShape& shape) {
  return int64_t{kMostPieceWaves} * WaveTiles(shape.kernel) * TileRows(shape);
}

void PrefillAttention(const PrefillShape& shape, const PrefillSchedule& schedule, const PrefillOperands& operands,
                      cudaStream_t stream) {
  const PrefillScratch& scratch = operands.scratch;
  const bool is_split = schedule.num_splits > 0;
  const bool has_sinks = operands.sinks != nullptr;
  RunPass({shape, schedule.chunks, operands, /*causal=*/true, is_split || has_sinks ? scratch.chunk_lse : nullptr},
          stream);
  if (has_sinks) MergeSinks(shape, schedule.first_token, schedule.chunks.end_token, operands, stream);
  if (!is_split) return;

  const int32_t* end = operands.schedule + schedule.words.size();
  const DeviceSplits splits{reinterpret_cast<const SplitChunk*>(end) - schedule.num_splits, schedule.num_splits,
                            schedule.most_split_tokens};
  SpreadQueries(shape, splits, operands, stream);
  // In place: a tile has read its queries before it writes over them.
  PrefillOperands pieces = operands;
  pieces.queries = pieces.output = scratch.pieces;
  pieces.query_stride = shape.layout.num_kv_heads * shape.layout.head_dim;
  RunPass({PieceShape(shape), schedule.pieces, pieces, /*causal=*/false, scratch.piece_lse}, stream);
  MergePieces(shape, splits, operands, stream);
}

}  // namespace sfi::cuda
