#include "worker/cuda/prefill_batch.h"

#include <algorithm>

namespace sfi::cuda {

PrefillBatch::PrefillBatch(const ModelConfig& config, const DeviceState& state, std::span<const PrefillChunk> chunks,
                           std::span<const SparseBlocks> sparse, int32_t first_token, PinnedArena& memory,
                           cudaStream_t stream)
    : state_(state),
      shape_(PrefillShapeOf(config, state.pool.layout.num_pages)),
      qkv_width_(config.qkv_width()),
      end_token_(first_token),
      stream_(stream),
      groups_(1) {
  if (config.has_slot_state()) CutIntoTiles(chunks, memory);
  std::vector<BatchToken> tokens;
  std::vector<ContextToWiden> contexts;
  for (size_t index = 0; index < chunks.size(); ++index) {
    const PrefillChunk& chunk = chunks[index];
    int32_t first_page = chunk.slot * state.slots.max_context_pages;
    if (state.pool.type == KvType::kFp8) {
      const int32_t pages = PagesFor(chunk.end);
      if (groups_.back().widened_pages + pages > state.widened.num_pages) groups_.emplace_back();
      Group& group = groups_.back();
      first_page = group.widened_pages;
      contexts.push_back({chunk.slot, first_page, pages});
      ++group.num_contexts;
      group.widened_pages += pages;
      group.most_pages = std::max(group.most_pages, pages);
    }
    const SparseBlocks& blocks = sparse[index];
    AddDense(first_page, chunk.begin, blocks.begin);
    AddSparse(first_page, blocks);
    AddDense(first_page, blocks.end, chunk.end);
    for (int32_t position = chunk.begin; position < chunk.end; ++position) tokens.push_back({chunk.slot, position});
  }
  memory.Upload<BatchToken>(state.step.tokens + first_token, tokens, stream);
  memory.Upload<ContextToWiden>(state.contexts_to_widen, contexts, stream);
  int32_t* words = state.prefill_schedules;
  for (Group& group : groups_) {
    for (Run& run : group.runs) {
      run.schedule = SchedulePrefill(run.shape, run.spans);
      memory.Upload<int32_t>(words, run.schedule.words, stream);
      words += run.schedule.words.size();
    }
  }
}

void PrefillBatch::AddDense(int32_t first_page, int32_t begin, int32_t end) {
  if (begin == end) return;
  std::vector<Run>& runs = groups_.back().runs;
  if (runs.empty() || runs.back().sparse) runs.push_back({.shape = shape_});
  runs.back().spans.push_back({first_page, end_token_, end - begin, end});
  end_token_ += end - begin;
}

void PrefillBatch::AddSparse(int32_t first_page, const SparseBlocks& blocks) {
  if (blocks.count() == 0) return;
  const SparseSpan span{blocks, first_page, end_token_};
  PrefillShape shape = shape_;
  shape.head_pages = span.HeadPages();
  groups_.back().runs.push_back({.spans = span.BlockSpans(), .sparse = span, .shape = shape});
  end_token_ += blocks.end - blocks.begin;
}

void PrefillBatch::CutIntoTiles(std::span<const PrefillChunk> chunks, PinnedArena& memory) {
  tiled_ = {.chunks = state_.unpaged.chunks, .first_token = end_token_};
  std::vector<TiledChunk> listed;
  for (const PrefillChunk& chunk : chunks) {
    const int32_t count = chunk.end - chunk.begin;
    listed.push_back({chunk.slot, tiled_.first_token + tiled_.num_tokens, count, chunk.begin, tiled_.num_tiles});
    ++tiled_.num_chunks;
    tiled_.num_tokens += count;
    tiled_.num_tiles += CeilDiv(count, kChunkTileTokens);
  }
  memory.Upload<TiledChunk>(state_.unpaged.chunks, listed, stream_);
}

void PrefillBatch::Attend(int32_t layer, const Bf16* qkv, const float* sinks, Bf16* output) const {
  const KvPool& pool = state_.pool;
  const bool widen = pool.type == KvType::kFp8;
  const int32_t* context_pages = widen ? state_.widened.page_table : state_.slots.context_pages;
  PrefillOperands operands{
      .schedule = state_.prefill_schedules,
      .layer_elements = widen ? state_.widened.elements : pool.Key<Bf16>(pool.layout.Cell(layer, 0, 0), 0),
      .queries = qkv,
      .query_stride = qkv_width_,
      .output = output,
      .scratch = state_.prefill,
      .sinks = sinks,
  };
  const ContextToWiden* contexts = state_.contexts_to_widen;
  for (const Group& group : groups_) {
    if (widen)
      WidenPages(pool, layer, state_.slots, contexts, group.num_contexts, group.most_pages, state_.widened, stream_);
    contexts += group.num_contexts;
    for (const Run& run : group.runs) {
      operands.page_table = context_pages;
      if (run.sparse) {
        ChoosePages(shape_, *run.sparse, operands, state_.page_choice, stream_);
        operands.page_table = state_.page_choice.lists;
      }
      PrefillAttention(run.shape, run.schedule, operands, stream_);
      operands.schedule += run.schedule.words.size();
    }
  }
}

}  // namespace sfi::cuda
