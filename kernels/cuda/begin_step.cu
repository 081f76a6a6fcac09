#include "kernels/cuda/begin_step.h"
#include "kernels/cuda/collectives.cuh"
#include "kernels/cuda/decode_work.h"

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

// Of a verify's rows only the first uses the trigger state, and AcceptDrafts sets the slot's length.
__device__ StepRow AdvanceRow(const PlannedRow& planned, const Slots& slots, const uint8_t* is_boundary) {
  SlotState& state = slots.states[planned.slot];
  const Policy policy = state.policy;
  StepRow row{.slot = planned.slot,
              .length = state.length - planned.role.drafts + planned.drafts_before + 1,
              .last_token = planned.last_token,
              .role = planned.role,
              .drafts_before = planned.drafts_before,
              .mask = planned.mask};
  if (planned.prefill_length > 0) {
    row.kind = StepKind::kPrefill;
    row.length = planned.prefill_length;
    state.selected_at = policy.SelectsAt(row.length) ? row.length : 0;
  } else if (planned.role.gear == Gear::kTriggered) {
    const bool at_boundary = is_boundary[slots.Tokens(row.slot)[row.length - 1]] != 0;
    row.kind = DecideStep(policy, row.length, state.selected_at, at_boundary);
  } else if (planned.role.gear == Gear::kDraft) {
    row.kind = StepKind::kFast;
  } else {
    row.kind = planned.drafts_before > 0 ? StepKind::kVerified : KindOfVerify(policy, row.length, state.selected_at);
  }
  if (IsRefresh(row.kind)) state.selected_at = row.length;
  if (row.kind == StepKind::kFast) {
    const FastView view = ViewOfFastStep(policy, row.length, state.selected_at);
    row.packed_tokens = view.packed_tokens;
    row.summaries = view.summaries;
    // An earlier step filled this entry of the table.
    if (view.summaries > 0) row.summary_page = slots.PackedPages(row.slot)[view.packed_tokens / kPageTokens];
    row.window_start = view.window_start;
    row.echo_entries = policy.echo_pages;
  }
  if (planned.role.drafts == 0) state.length = row.length;
  return row;
}

// Advances the rows, and lists those that select with their shares of the scratch.
__device__ void PlanRows(const StepInput& input, const Slots& slots, const Step& step) {
  int32_t jobs = 0;
  int32_t chunks = 0;
  int64_t scratch_pages = 0;
  bool any_exclusivity = false;
  for (int32_t first = 0; first < input.num_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    StepRow row{};
    SelectorJob job{};
    bool selects = false;
    if (index < input.num_rows) {
      const PlannedRow planned = input.rows[index];
      const SlotState& state = slots.states[planned.slot];
      const int32_t selected_before = planned.drafts_before == 0 ? state.selected_at : 0;
      if (planned.role.drafts > 0 && planned.drafts_before == 0) {
        step.verifies[planned.verify_index].first_row = index;
      }
      row = AdvanceRow(planned, slots, input.is_boundary);
      selects = IsRefresh(row.kind) || (row.kind == StepKind::kPrefill && state.selected_at > 0);
      row.coverage = IsRefresh(row.kind) && selected_before > 0 ? 0 : -1;
      job = {.policy = state.policy,
             .slot = row.slot,
             .length = row.length,
             .row = index,
             .first_query = row.kind == StepKind::kPrefill ? row.last_token + 1 - kPromptQueries : -1,
             .has_outgoing = row.coverage == 0,
             .outgoing = ViewOfFastStep(state.policy, row.length, selected_before)};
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
    jobs += place.total;
    chunks += chunk.total;
    scratch_pages += page.total;
  }
  if (threadIdx.x == 0)
    *step.header = {input.num_decode_rows, jobs, chunks, scratch_pages * kPageTokens, any_exclusivity};
}

__device__ void PlanAttention(const StepInput& input, const Step& step, int32_t multiprocessors) {
  const int32_t num_rows = input.num_decode_rows;
  int32_t pages = 0;
  int32_t longest = 0;
  // Until the barrier below, each thread reads only the rows that it wrote itself.
  for (int32_t index = threadIdx.x; index < num_rows; index += kThreads) {
    pages += step.rows[index].NumListedPages();
    longest = Max(longest, step.rows[index].NumListedPages());
  }
  pages = BlockReduce<kThreads>(pages, Add{});
  longest = BlockReduce<kThreads>(longest, Larger{});
  const bool is_long = pages * input.segments_per_row >= kLongStepItems * multiprocessors;
  const int32_t blocks = (is_long ? kLongStepBlocks : 1) * multiprocessors;
  const WorkSplit split = SplitWork(num_rows * input.segments_per_row, longest, pages * input.segments_per_row, blocks);

  int32_t items = 0;
  for (int32_t first = 0; first < num_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    const int32_t per_segment = index < num_rows ? Max(step.rows[index].NumListedPages(), split.segment_items) : 0;
    const PrefixSum item = BlockPrefixSum<kThreads>(per_segment * input.segments_per_row);
    if (index < num_rows) step.first_item[index] = items + item.before;
    items += item.total;
  }
  if (threadIdx.x == 0) {
    step.first_item[num_rows] = items;
    step.header->is_long = is_long;
  }
  __syncthreads();
  for (int32_t block = threadIdx.x; block < kLongStepBlocks * multiprocessors; block += kThreads) {
    const int32_t first = Min(block * split.items_per_block, items);
    const int32_t row = LastAtMost(num_rows, first, [&](int32_t index) { return step.first_item[index]; });
    step.stretches[block] = {{step.rows[row], row, step.first_item[row], step.first_item[row + 1]},
                             first,
                             Min(first + split.items_per_block, items),
                             split.items_per_block};
  }
}

__device__ void PlanVerifies(const StepInput& input, const Step& step, int32_t multiprocessors) {
  __syncthreads();
  const auto length_of = [&](int32_t index) {
    return static_cast<float>(step.rows[step.verifies[index].first_row].length);
  };
  float total = 0;
  for (int32_t index = threadIdx.x; index < input.num_verifies; index += kThreads) total += length_of(index);
  const float splits_per_token =
      VerifySplits(multiprocessors, input.segments_per_row) / BlockReduce<kThreads>(total, Add{});
  int32_t splits = 0;
  for (int32_t first = 0; first < input.num_verifies; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    // Rounded down, since a block too many would run alone at the end. The tenth is for rows of nearly one length.
    const int32_t own =
        index < input.num_verifies ? Max(static_cast<int32_t>(length_of(index) * splits_per_token + 0.1F), 1) : 0;
    const PrefixSum split = BlockPrefixSum<kThreads>(own);
    if (own > 0) step.verifies[index] = {step.verifies[index].first_row, splits + split.before, own};
    splits += split.total;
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
  if (input.num_decode_rows > 0) PlanAttention(input, step, multiprocessors);
  if (input.num_verifies > 0) PlanVerifies(input, step, multiprocessors);
}

__global__ void SetConditionKernel(cudaGraphConditionalHandle condition, const StepHeader* header) {
  cudaGraphSetConditional(condition, header->num_jobs > 0 || header->is_long ? 1 : 0);
}

}  // namespace

void CountSlotTokens(const Slots& slots, int32_t slot, int32_t prefill_length, cudaStream_t stream) {
  SFI_CUDA_CHECK(cudaMemsetAsync(slots.TokenCounts(slot), 0, sizeof(uint32_t) * slots.vocab_size, stream));
  Launch(CountTokensKernel, {dim3(CeilDiv(prefill_length, kThreads)), kThreads}, stream, slots, slot, prefill_length);
}

void BeginStep(const StepInput& input, const Slots& slots, const Step& step, cudaStream_t stream) {
  Launch(BeginStepKernel, {dim3(1 + CeilDiv(input.num_entries, kThreads)), kThreads}, stream, input, slots, step,
         Gpu().multiprocessors);
}

void SetIfHeavy(cudaGraphConditionalHandle condition, const Step& step, cudaStream_t stream) {
  Launch(SetConditionKernel, {dim3(1), 1}, stream, condition, step.header);
}

}  // namespace sfi::cuda
