#include "worker/cuda/device_state.h"

#include <algorithm>
#include <numeric>
#include <vector>

namespace sfi::cuda {
namespace {

Slots AllocateSlots(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                    DeviceArena& memory) {
  const int64_t count = limits.max_num_seqs;
  Slots slots{};
  slots.max_tokens = limits.max_model_len + 1;  // a full context still samples a token
  slots.max_context_pages = PagesFor(limits.max_model_len);
  slots.max_packed_pages = options.max_packed_pages;
  slots.vocab_size = config.vocab_size;
  slots.states = memory.Allocate<SlotState>(count);
  slots.tokens = memory.Allocate<int32_t>(count * slots.max_tokens);
  slots.context_pages = memory.Allocate<int32_t>(count * slots.max_context_pages);
  slots.packed_pages = memory.Allocate<int32_t>(count * slots.max_packed_pages);
  slots.token_counts = memory.Allocate<uint32_t>(count * config.vocab_size);
  slots.biases = memory.Allocate<LogitBias>(count * kMaxLogitBiases);
  slots.stop_tokens = memory.Allocate<int32_t>(count * kMaxStopTokens);
  if (options.layer_budgets) {
    slots.packed_sizes = memory.Allocate<PackedSize>(count * config.num_kv_layers());
    slots.drifts = memory.Allocate<float>(count * config.num_kv_layers() * config.num_kv_heads);
  }
  return slots;
}

int64_t SamplingRows(const WorkerLimits& limits) { return std::max(limits.max_sampled_tokens, limits.max_num_seqs); }

Step AllocateStep(const ModelConfig& config, const WorkerOptions& options, int64_t rows, int64_t samples,
                  int64_t tokens, DeviceArena& memory) {
  const int32_t layer_copies = options.layer_budgets ? config.num_kv_layers() : 0;
  const int64_t plans = 1 + layer_copies;
  const int32_t splits = AttentionScratch::MaxBlocks();
  return {
      .header = memory.Allocate<StepHeader>(plans),
      .tokens = memory.Allocate<BatchToken>(tokens),
      .rows = memory.Allocate<StepRow>(plans * samples),
      .spans = memory.Allocate<RowSpan>(plans * rows),
      .first_item = memory.Allocate<int32_t>(plans * (rows + 1)),
      .kv_splits = memory.Allocate<KvSplit>(plans * splits),
      .jobs = memory.Allocate<SelectorJob>(plans * rows),
      .echo_pages = memory.Allocate<int32_t>(rows * kMaxEchoPages),
      .echo_pool_pages = memory.Allocate<int32_t>(rows * kMaxEchoPages),
      .echo_masks = memory.Allocate<uint16_t>(rows * config.num_kv_layers() * config.num_kv_heads * kMaxEchoPages),
      .layer_copies = layer_copies,
      .max_rows = static_cast<int32_t>(rows),
      .max_samples = static_cast<int32_t>(samples),
      .max_splits = splits,
      .first_drifts = memory.Copy<float>(config.FirstDrifts()),
  };
}

Activations AllocateActivations(const ModelConfig& config, int64_t samples, int64_t tokens, DeviceArena& memory) {
  const int64_t mlp_width = config.WidestDenseMlp();
  const int64_t tallest_quantized =
      config.is_quantized() ? std::max<int64_t>(config.WidestMixerInput(), 2 * mlp_width) : 0;
  const int64_t widest_input = std::max<int64_t>({config.hidden_size, config.WidestMixerOutput(), mlp_width});
  return {
      .residual = memory.Allocate<float>(tokens * config.hidden_size),
      .trunk = config.has_sandwich_norms() ? memory.Allocate<float>(tokens * config.hidden_size) : nullptr,
      .aside = config.layers.front().norms_each_branch ? memory.Allocate<float>(tokens * config.hidden_size) : nullptr,
      .norm = {memory.Allocate<Bf16>(tokens * config.hidden_size),
               memory.Allocate<float>(int64_t{kMediumBatchTokens} * kSquareSumParts), config.norm_epsilon},
      .rotations = memory.Allocate<float2>(tokens * config.head_dim / 2),
      .local_rotations = memory.Allocate<float2>(tokens * config.local_rotary.dims() / 2),
      .query_scales = config.query_scaling.has_effect() ? memory.Allocate<float>(tokens) : nullptr,
      .qkv = {memory.Allocate<Bf16>(tokens * config.qkv_width()), memory.Allocate<Bf16>(tokens * config.qkv_width())},
      .attention_gates = config.gated_attention ? memory.Allocate<Bf16>(tokens * config.query_width()) : nullptr,
      .attended = memory.Allocate<Bf16>(tokens * config.WidestMixerOutput()),
      .gate_up = memory.Allocate<Bf16>(tokens * 2 * mlp_width),
      .gated = memory.Allocate<Bf16>(tokens * mlp_width),
      .logits = memory.Allocate<float>(samples * config.vocab_size),
      .widened_weights = memory.Allocate<Bf16>(tallest_quantized * config.hidden_size),
      .reordered = config.quantization.scheme.act_order ? memory.Allocate<Bf16>(tokens * widest_input) : nullptr,
  };
}

StateBuffers AllocateStates(const ModelConfig& config, const WorkerLimits& limits, int64_t tokens,
                            DeviceArena& memory) {
  const int64_t heads = config.num_state_heads();
  const int64_t tiles = tokens / kChunkTileTokens + limits.max_num_seqs;  // each chunk may end in a part-filled one
  const auto store = [&](int64_t blocks) -> StateStore {
    return {memory.Allocate<DeltaState>(blocks * heads), memory.Allocate<Bf16>(blocks * config.num_ring_elements())};
  };
  return {.slots = store(limits.max_num_seqs),
          .snapshots = store(limits.num_snapshots),
          .kept = memory.Allocate<DeltaKept>(heads * limits.max_num_seqs),
          .projections = memory.Allocate<Bf16>(tokens * config.WidestMixerInput()),
          .gates = memory.Allocate<float>(tokens * 2 * config.delta.value_heads),
          .chunks = memory.Allocate<TiledChunk>(limits.max_num_seqs),
          .tiles = memory.Allocate<DeltaTile>(tiles * config.delta.value_heads)};
}

WidenedPages AllocateWidenedPages(const ModelConfig& config, const WorkerLimits& limits, DeviceArena& memory) {
  const KvLayout layout{1, PagesFor(limits.max_model_len), config.num_kv_heads, config.head_dim};
  std::vector<int32_t> in_order(layout.num_pages);
  std::iota(in_order.begin(), in_order.end(), 0);
  return {memory.Allocate<Bf16>(layout.NumCells() * layout.CellElements()), memory.Copy<int32_t>(in_order),
          layout.num_pages};
}

PrefillScratch AllocatePrefillScratch(const ModelConfig& config, int64_t tokens, DeviceArena& memory) {
  const int64_t vectors = PrefillScratch::MaxPieceVectors(PrefillShapeOf(config, 0));
  return {memory.Allocate<float>(tokens * config.num_heads), memory.Allocate<Bf16>(vectors * config.head_dim),
          memory.Allocate<float>(vectors)};
}

ChoiceScratch AllocateChoiceScratch(const ModelConfig& config, int32_t blocks, int32_t pages, DeviceArena& memory) {
  const int32_t round_blocks = ChoiceScratch::RoundBlocks(blocks, pages);
  const int64_t round_pages = int64_t{round_blocks} * pages;
  return {round_blocks, memory.Allocate<ProbeLogits>(round_pages * config.num_heads),
          memory.Allocate<float>(round_pages * config.num_kv_heads),
          memory.Allocate<int32_t>(int64_t{blocks} * pages * config.num_kv_heads)};
}

int32_t GatheredScoresPerToken(int32_t ranks) { return ranks > 1 ? ranks : 0; }

const uint8_t* CopyBoundaryTable(const ModelConfig& config, const WorkerOptions& options, DeviceArena& memory) {
  std::vector<uint8_t> table(config.vocab_size, 0);
  for (const int32_t token : options.boundary_tokens) {
    if (token >= 0 && token < config.vocab_size) table[token] = 1;
  }
  return memory.Copy<uint8_t>(table);
}

}  // namespace

PrefillShape PrefillShapeOf(const ModelConfig& config, int32_t num_pages) {
  return {BestPrefillKernel(config.head_dim), config.num_heads, LayoutOf(config, num_pages)};
}

MixtureScratch AllocateMixture(const ModelConfig& config, int64_t tokens, DeviceArena& memory) {
  const ExpertConfig& experts = config.experts;
  const int32_t shared = experts.shared_size > 0 ? 1 : 0;  // see SharedChoice
  const int64_t rows = tokens * (experts.per_token + shared);
  return {
      .routing = {.logits = memory.Allocate<float>(tokens * (experts.count + shared * kGateLogits)),
                  .scores = memory.Allocate<float>(tokens * experts.count),
                  .choices = memory.Allocate<ExpertChoice>(rows),
                  .row_tokens = memory.Allocate<int32_t>(rows),
                  .norm_scales = memory.Allocate<float>(kMediumBatchTokens),
                  .tiles = memory.Allocate<TokenTile>(RoutingScratch::MaxTiles(rows, experts.count + shared)),
                  .num_tiles = memory.Allocate<int32_t>(1),
                  .arrivals = memory.Allocate<int32_t>(1)},
      .gated = memory.Allocate<Bf16>(rows * experts.intermediate_size),
      .outputs = memory.Allocate<Bf16>(rows * config.hidden_size),
  };
}

DeviceState AllocateFixedState(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                               DeviceArena& memory) {
  const int64_t rows = limits.max_num_seqs;
  const int64_t samples = SamplingRows(limits);
  const int64_t tokens = std::max(limits.max_num_batched_tokens, limits.max_num_seqs);
  DeviceState state{};
  state.slots = AllocateSlots(config, options, limits, memory);
  state.step = AllocateStep(config, options, rows, samples, tokens, memory);
  state.is_boundary = CopyBoundaryTable(config, options, memory);
  state.activations = AllocateActivations(config, samples, tokens, memory);
  if (config.experts.count > 0) state.mixture = AllocateMixture(config, tokens, memory);
  if (config.has_slot_state()) state.unpaged = AllocateStates(config, limits, tokens, memory);
  if (options.kv_type == KvType::kFp8) state.widened = AllocateWidenedPages(config, limits, memory);
  state.contexts_to_widen = memory.Allocate<ContextToWiden>(rows);
  // A sparse query block is a span, and may cut a chunk's dense queries in two.
  const int32_t blocks = limits.max_num_batched_tokens / kQueryBlockTokens;
  state.prefill_schedules = memory.Allocate<int32_t>(MaxPrefillScheduleWords(
      PrefillShapeOf(config, 0), limits.max_num_seqs + 2 * blocks, limits.max_num_batched_tokens));
  state.page_choice = AllocateChoiceScratch(config, blocks, state.slots.max_context_pages, memory);
  state.prefill = AllocatePrefillScratch(config, tokens, memory);
  state.attention = {memory.Allocate<uint32_t>(AttentionScratch::Words(config.head_dim))};
  const int32_t batched_layers = options.tensor_parallel_size > 1 ? 1 : LayersPerLane(config.num_kv_layers());
  for (RecordedAttention& recorded : state.recorded) {
    recorded.normalisers = memory.Allocate<LogNormalisers>(batched_layers * samples * config.num_heads);
  }
  state.wide_partials = memory.Allocate<float>(WidePartialFloats(samples, config.num_heads, LayoutOf(config, 0)));
  state.echo = {memory.Allocate<uint32_t>(rows * EchoScratch::MatchesPerRow(state.slots.max_tokens)),
                memory.Allocate<int32_t>(rows), memory.Allocate<PhraseCount>(rows * kTrailTokens)};
  const int64_t logits = samples * config.vocab_size;
  state.sampler = {memory.Allocate<float>(logits),
                   memory.Allocate<float>(logits),
                   memory.Allocate<int32_t>(logits),
                   memory.Allocate<ChunkSummary>(samples * CeilDiv(config.vocab_size, kSamplerChunk)),
                   memory.Allocate<int32_t>(samples),
                   memory.Allocate<uint32_t>(samples * MaskWords(config.vocab_size))};
  return state;
}

void AllocateGatheredLogits(const ModelConfig& config, int32_t ranks, const WorkerLimits& limits, DeviceArena& memory,
                            DeviceState& state) {
  state.gathered_logits = memory.Allocate<float>(SamplingRows(limits) * RoundUp(config.vocab_size, ranks));
}

int64_t SelectorBytesPerToken(const ModelConfig& config, int32_t ranks) {
  constexpr int64_t kBytesByPosition = 3 * sizeof(float) + 2 * sizeof(int32_t) / kRun;
  const int64_t of_lane = int64_t{sizeof(RecordedLogit)} * config.num_heads + kBytesByPosition * config.num_kv_heads;
  return kSelectorLanes * of_lane + int64_t{sizeof(float)} * GatheredScoresPerToken(ranks);
}

void AllocatePool(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                  DeviceArena& memory, DeviceState& state) {
  const KvLayout layout = LayoutOf(config, limits.num_pages);
  state.pool = {layout, options.kv_type};
  state.pool.data = memory.Allocate<std::byte>(state.pool.DataBytes());
  state.pool.tags = memory.Allocate<TokenTag>(layout.NumCells() * kPageTokens);
  if (options.kv_type == KvType::kFp8)
    state.pool.scales = memory.Allocate<TokenScales>(layout.NumCells() * kPageTokens);
  for (RecordedAttention& recorded : state.recorded) {
    recorded.logits = memory.Allocate<RecordedLogit>(limits.selector_tokens * config.num_heads);
  }
  const int64_t candidates = limits.selector_tokens * config.num_kv_heads;
  const int64_t chunks = SelectorScratch::MaxChunks(limits.selector_tokens, limits.max_num_seqs) * config.num_kv_heads;
  for (SelectorScratch& scratch : state.selector) {
    scratch = {
        .roots = memory.Allocate<float>(candidates),
        .spare = memory.Allocate<float>(candidates),
        .scores = memory.Allocate<float>(candidates),
        .run_bins = memory.Allocate<uint16_t>(candidates / kRun),
        .listed_runs = memory.Allocate<int32_t>(candidates / kRun),
        .prompt_stats = memory.Allocate<float2>(chunks * config.group_size() * kPromptQueries),
        .fusion_sums = memory.Allocate<float>(chunks * kSelectorWarps * kFusionSums),
        .fusions = memory.Allocate<Fusion>(chunks),
    };
  }
  state.gathered_scores =
      memory.Allocate<float>(limits.selector_tokens * GatheredScoresPerToken(options.tensor_parallel_size));
}

}  // namespace sfi::cuda
