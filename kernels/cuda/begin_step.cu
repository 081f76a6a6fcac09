#include "kernels/cuda/begin_step.h"
#include "kernels/cuda/collectives.cuh"

namespace sfi::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void CountTokensKernel(Slots slots, int32_t slot, int32_t prefill_length) {
  const int32_t position = blockIdx.x * kThreads + threadIdx.x;
  if (position >= prefill_length) return;
  uint32_t* count = slots.TokenCounts(slot) + slots.Tokens(slot)[position];
  if (position < slots.states[slot].prompt_length) {
    atomicOr(count, kSeenInPrompt);
  } else {
    atomicAdd(count, 1);
  }
}

// Only the first token of a row uses the trigger state, so only it may change that.
__device__ StepKind KindOf(const PlannedRow& planned, const Slots& slots, int32_t length, const uint8_t* is_boundary) {
  SlotState& state = slots.states[planned.slot];
  if (planned.prefill_length > 0) return StepKind::kPrefill;
  if (planned.place.mode == DecodeMode::kDraft) return StepKind::kFast;
  if (planned.place.offset > 0) return StepKind::kVerified;
  if (planned.place.mode == DecodeMode::kVerify) return KindOfVerify(planned.selected >= 0, planned.replaces);
  return DecideStep(state.policy, length, state.selected_at, is_boundary[slots.Tokens(planned.slot)[length - 1]] != 0);
}

__device__ void SetView(const FastView& view, const Slots& slots, StepRow& row) {
  row.packed_tokens = view.packed_tokens;
  row.summaries = view.summaries;
  // An earlier step filled this entry of the table.
  if (view.summaries > 0) row.summary_page = slots.PackedPages(row.slot)[view.packed_tokens / kPageTokens];
  row.window_start = view.window_start;
}

// After a verify of drafts it is AcceptDrafts that sets the slot's length.
__device__ StepRow AdvanceRow(const PlannedRow& planned, const Slots& slots, const uint8_t* is_boundary) {
  SlotState& state = slots.states[planned.slot];
  const TokenPlace& place = planned.place;
  const int32_t length = planned.prefill_length > 0 ? planned.prefill_length : state.length + place.drafts_before + 1;
  StepRow row{.slot = planned.slot,
              .length = length,
              .last_token = planned.last_token,
              .kind = KindOf(planned, slots, length, is_boundary),
              .place = place,
              .mask = planned.mask};
  if (place.drafts_before > 0 && length > state.known_length) slots.Tokens(row.slot)[length - 1] = place.draft;
  if (planned.prefill_length > 0) state.selected_at = state.policy.PrefillSelectsAt(length) ? length : 0;
  if (planned.selected >= 0) state.policy.selected = planned.selected;
  if (IsRefresh(row.kind)) state.selected_at = length;
  if (row.kind == StepKind::kFast && place.offset == 0) {
    const FastView view = ViewOfFastStep(state.policy, length, state.selected_at);
    SetView(view, slots, row);
    row.echo_entries = state.policy.echo_pages;
    row.trail_entries = state.policy.TrailPages();
  }
  if (planned.prefill_length == 0 && place.offset == 0) {
    row.unfolded = state.length - state.folded_length;
    state.folded_length = state.length;
  }
  if (planned.prefill_length > 0 && place.row_tokens == 1) state.folded_length = length;
  if (place.mode != DecodeMode::kDraft && place.row_tokens == 1) state.length = length;
  return row;
}

// Advances the rows, and lists those that select with their shares of the scratch.
__device__ void PlanRows(const StepInput& input, const Slots& slots, const Step& step) {
  int32_t jobs = 0;
  int32_t chunks = 0;
  int64_t scratch_pages = 0;
  bool any_exclusivity = false;
  bool any_from_prompt = false;
  for (int32_t first = 0; first < input.num_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    StepRow row{};
    SelectorJob job{};
    bool selects = false;
    if (index < input.num_rows) {
      const PlannedRow planned = input.rows[index];
      const SlotState& state = slots.states[planned.slot];
      const bool is_first = planned.place.offset == 0;
      const Policy policy_before = is_first ? state.policy : Policy{};
      const int32_t selected_before = is_first ? state.selected_at : 0;
      if (is_first && planned.prefill_length == 0) step.spans[planned.place.decode_row].first_token = index;
      row = AdvanceRow(planned, slots, input.is_boundary);
      selects = IsRefresh(row.kind) || (row.kind == StepKind::kPrefill && state.selected_at > 0);
      row.coverage = IsRefresh(row.kind) && row.kind != StepKind::kRefreshFirst ? 0 : -1;
      job = {.policy = planned.selected >= 0 ? policy_before.WithSelected(planned.selected) : policy_before,
             .slot = row.slot,
             .length = row.length,
             .row = index,
             .first_query = row.kind == StepKind::kPrefill ? row.last_token + 1 - kPromptQueries : -1,
             .has_outgoing = row.coverage == 0,
             .outgoing = ViewOfFastStep(policy_before, row.length, selected_before)};
      row.first_candidate = job.policy.sink;
      row.end_candidate = selects ? job.EndCandidate() : 0;
    }
    const PrefixSum place = BlockPrefixSum<kThreads>(selects ? 1 : 0);
    const PrefixSum chunk = BlockPrefixSum<kThreads>(selects ? job.NumChunks() : 0);
    const PrefixSum page = BlockPrefixSum<kThreads>(selects ? PagesFor(row.length) : 0);
    job.first_chunk = chunks + chunk.before;
    job.scratch_token = row.scratch_token = (scratch_pages + page.before) * kPageTokens;
    if (selects) step.jobs[jobs + place.before] = job;
    if (index < input.num_rows) {
      step.rows[index] = row;
      if (row.kind != StepKind::kPrefill) step.tokens[index] = {row.slot, row.length - 1};
    }
    any_exclusivity |= __syncthreads_or(selects && job.policy.exclusivity != 0) != 0;
    any_from_prompt |= __syncthreads_or(selects && job.first_query >= 0) != 0;
    jobs += place.total;
    chunks += chunk.total;
    scratch_pages += page.total;
  }
  if (threadIdx.x != 0) return;
  StepHeader header{input.num_decode_rows,       input.num_decode_tokens, jobs, chunks,
                    scratch_pages * kPageTokens, any_exclusivity};
  // A prompt's job reads its layer's queries, which do not last.
  if (!any_from_prompt) header.batched_layers = BatchedLayers(header, input.num_kv_heads, input.batching_tokens);
  *step.header = header;
}

// A layer's copy of the plan keeps the step's is_long, by which the graph has chosen its grid.
__device__ void PlanAttention(const StepInput& input, const Step& step, int32_t multiprocessors, bool is_copy) {
  const int32_t num_rows = input.num_decode_rows;
  const int32_t segments_per_row = input.SegmentsPerRow();
  int32_t pages = 0;
  int32_t longest = 0;
  // Until the barrier below, each thread reads only the rows that it wrote itself.
  for (int32_t index = threadIdx.x; index < num_rows; index += kThreads) {
    pages += step.rows[index].NumListedPages();
    longest = Max(longest, step.rows[index].NumListedPages());
  }
  pages = BlockReduce<kThreads>(pages, Add{});
  longest = BlockReduce<kThreads>(longest, Larger{});
  const bool is_long = is_copy ? step.header->is_long : pages * segments_per_row >= kLongStepItems * multiprocessors;
  const int32_t blocks = (is_long ? kLongStepBlocks : 1) * multiprocessors;
  const WorkSplit split = SplitWork(num_rows * segments_per_row, longest, pages * segments_per_row, blocks);

  int32_t items = 0;
  for (int32_t first = 0; first < num_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    const int32_t per_segment = index < num_rows ? Max(step.rows[index].NumListedPages(), split.segment_items) : 0;
    const PrefixSum item = BlockPrefixSum<kThreads>(per_segment * segments_per_row);
    if (index < num_rows) step.first_item[index] = items + item.before;
    items += item.total;
  }
  if (threadIdx.x == 0) {
    step.first_item[num_rows] = items;
    if (!is_copy) step.header->is_long = is_long;
  }
  __syncthreads();
  for (int32_t block = threadIdx.x; block < kLongStepBlocks * multiprocessors; block += kThreads) {
    const int32_t first = Min(block * split.items_per_block, items);
    const int32_t row = LastAtMost(num_rows, first, [&](int32_t index) { return step.first_item[index]; });
    const RowItems of_row{step.rows[row], row, step.first_item[row], step.first_item[row + 1]};
    step.kv_splits[block] = {of_row, Segment::Of(of_row, first, input.num_kv_heads, input.group_size), first,
                             Min(first + split.items_per_block, items), split.items_per_block};
  }
}

__device__ void PlanWideAttention(const StepInput& input, const Step& step, int32_t multiprocessors) {
  __syncthreads();
  int32_t units = 0;
  for (int32_t first = 0; first < input.num_decode_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    int32_t own = 0;
    if (index < input.num_decode_rows) {
      const StepRow& row = step.rows[step.spans[index].first_token];
      own = kRowUnits + row.NumListedPages() * UnitsPerPage(row.place.row_tokens, input.group_size);
    }
    const PrefixSum unit = BlockPrefixSum<kThreads>(own);
    if (own > 0) step.spans[index] = {step.spans[index].first_token, units + unit.before, units + unit.before + own};
    units += unit.total;
  }
  if (threadIdx.x != 0) return;
  step.header->units_per_block = Max(CeilDiv(units, WideBlocks(multiprocessors, input.SegmentsPerRow())), kRowUnits);
}

__device__ void PlanEitherAttention(const StepInput& input, const Step& step, int32_t multiprocessors, bool is_copy) {
  if (input.num_decode_tokens > input.num_decode_rows) {
    PlanWideAttention(input, step, multiprocessors);
  } else if (input.num_decode_rows > 0) {
    PlanAttention(input, step, multiprocessors, is_copy);
  }
}

// Block 0 plans, and the others fill the page tables.
__global__ void __launch_bounds__(kThreads)
    BeginStepKernel(StepInput input, Slots slots, Step step, int32_t multiprocessors) {
  if (blockIdx.x > 0) {
    const int32_t index = (blockIdx.x - 1) * kThreads + threadIdx.x;
    if (index < input.num_entries) {
      const TableEntry entry = input.entries[index];
      *entry.address = entry.page;
    }
    return;
  }
  PlanRows(input, slots, step);
  PlanEitherAttention(input, step, multiprocessors, /*is_copy=*/false);
}

// Gives the job its layer's size, and records that. No block writes a drift that another reads.
__device__ void SizeJob(SelectorJob& job, const Slots& slots, const Step& step, int32_t layer, int32_t kv_heads) {
  const int32_t num_layers = step.layer_copies;
  float* drifts = slots.drifts + int64_t{job.slot} * num_layers * kv_heads;
  const auto drift_of = [&](int32_t index) {
    if (!job.has_outgoing) return step.first_drifts[index];
    float sum = 0;
    for (int32_t head = 0; head < kv_heads; ++head) sum += drifts[index * kv_heads + head];
    return sum / kv_heads;
  };
  job.adapts = job.policy.allocation == Allocation::kAdaptive;
  job.policy = PolicyOfLayer(job.policy, layer, num_layers, drift_of);
  PackedSize& size = slots.packed_sizes[int64_t{job.slot} * num_layers + layer];
  job.outgoing = size.View(job.outgoing.window_start);
  size = PackedSize::Of(job.policy, job.length);
  for (int32_t head = 0; !job.has_outgoing && head < kv_heads; ++head)
    drifts[layer * kv_heads + head] = drift_of(layer);
}

// Each block writes one layer's copy of the plan. A slot has one row, so none both selects and reads a selection.
__global__ void __launch_bounds__(kThreads)
    PlanLayersKernel(StepInput input, Slots slots, Step step, int32_t multiprocessors) {
  const int32_t layer = blockIdx.x;
  const Step own = step.OfLayer(layer);
  if (threadIdx.x == 0) *own.header = *step.header;
  for (int32_t index = threadIdx.x; index < input.num_decode_rows; index += kThreads)
    own.spans[index] = step.spans[index];
  for (int32_t index = threadIdx.x; index < input.num_decode_tokens; index += kThreads) {
    StepRow row = step.rows[index];
    if (row.kind == StepKind::kFast && row.place.offset == 0 && slots.states[row.slot].policy.DiffersByLayer()) {
      SetView(slots.packed_sizes[int64_t{row.slot} * step.layer_copies + layer].View(row.window_start), slots, row);
    }
    own.rows[index] = row;
  }
  for (int32_t index = threadIdx.x; index < step.header->num_jobs; index += kThreads) {
    SelectorJob job = step.jobs[index];
    if (job.policy.DiffersByLayer()) SizeJob(job, slots, step, layer, input.num_kv_heads);
    own.jobs[index] = job;
  }
  __syncthreads();
  PlanEitherAttention(input, own, multiprocessors, /*is_copy=*/true);
}

__global__ void WeighKernel(cudaGraphConditionalHandle condition, const StepHeader* header, int32_t num_layers) {
  StepWeight weight = header->batched_layers >= LayersPerLane(num_layers) ? StepWeight::kBatched : StepWeight::kHeavy;
  if (header->num_jobs == 0) weight = header->is_long ? StepWeight::kBatched : StepWeight::kLight;
  cudaGraphSetConditional(condition, static_cast<uint32_t>(weight));
}

}  // namespace

void CountSlotTokens(const Slots& slots, int32_t slot, int32_t prefill_length, cudaStream_t stream) {
  SFI_CUDA_CHECK(cudaMemsetAsync(slots.TokenCounts(slot), 0, sizeof(uint32_t) * slots.vocab_size, stream));
  Launch(CountTokensKernel, {dim3(CeilDiv(prefill_length, kThreads)), kThreads}, stream, slots, slot, prefill_length);
}

void BeginStep(const StepInput& input, const Slots& slots, const Step& step, cudaStream_t stream) {
  Launch(BeginStepKernel, {dim3(1 + CeilDiv(input.num_entries, kThreads)), kThreads}, stream, input, slots, step,
         Gpu().multiprocessors);
  if (step.layer_copies == 0) return;
  Launch(PlanLayersKernel, {dim3(step.layer_copies), kThreads}, stream, input, slots, step, Gpu().multiprocessors);
}

void WeighStep(cudaGraphConditionalHandle condition, const Step& step, int32_t num_layers, cudaStream_t stream) {
  Launch(WeighKernel, {dim3(1), 1}, stream, condition, step.header, num_layers);
}

}  // namespace sfi::cuda
