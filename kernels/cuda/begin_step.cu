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

__device__ StepRow AdvanceRow(const PlannedRow& planned, const Slots& slots, const uint8_t* is_boundary) {
  SlotState& state = slots.states[planned.slot];
  const Policy policy = state.policy;
  StepRow row{.slot = planned.slot, .length = planned.prefill_length, .last_token = planned.last_token};
  if (planned.prefill_length > 0) {
    row.kind = StepKind::kPrefill;
    state.selected_at = policy.SelectsAt(row.length) ? row.length : 0;
  } else {
    row.length = state.length + 1;
    const bool at_boundary = is_boundary[slots.Tokens(row.slot)[row.length - 1]] != 0;
    row.kind = DecideStep(policy, row.length, state.selected_at, at_boundary);
    if (IsRefresh(row.kind)) state.selected_at = row.length;
  }
  if (row.kind == StepKind::kFast) {
    const FastView view = ViewOfFastStep(policy, row.length, state.selected_at);
    row.packed_tokens = view.packed_tokens;
    row.window_start = view.window_start;
    row.echo_entries = policy.echo_pages;
  }
  state.length = row.length;
  return row;
}

// Advances the rows, and lists those that select with their shares of the scratch.
__device__ void PlanRows(const StepInput& input, const Slots& slots, const Step& step) {
  int32_t jobs = 0;
  int32_t chunks = 0;
  int64_t scratch_pages = 0;
  for (int32_t first = 0; first < input.num_rows; first += kThreads) {
    const int32_t index = first + threadIdx.x;
    StepRow row{};
    Policy policy;
    bool selects = false;
    if (index < input.num_rows) {
      row = AdvanceRow(input.rows[index], slots, input.is_boundary);
      policy = slots.states[row.slot].policy;
      selects = slots.states[row.slot].selected_at == row.length;
    }
    const PrefixSum job = BlockPrefixSum<kThreads>(selects ? 1 : 0);
    const PrefixSum chunk =
        BlockPrefixSum<kThreads>(selects ? CeilDiv(policy.NumCandidates(row.length), kSelectorChunk) : 0);
    const PrefixSum page = BlockPrefixSum<kThreads>(selects ? PagesFor(row.length) : 0);
    row.scratch_token = (scratch_pages + page.before) * kPageTokens;
    if (selects) {
      const int32_t first_query = row.kind == StepKind::kPrefill ? row.last_token + 1 - kPromptQueries : -1;
      step.jobs[jobs + job.before] = {policy,           row.slot, row.length, first_query, chunks + chunk.before,
                                      row.scratch_token};
    }
    if (index < input.num_rows) step.rows[index] = row;
    if (index < input.num_decode_rows) step.tokens[index] = {row.slot, row.length - 1};
    jobs += job.total;
    chunks += chunk.total;
    scratch_pages += page.total;
  }
  if (threadIdx.x == 0) *step.header = {input.num_decode_rows, jobs, chunks, 0};
}

// Each thread reads the rows that it wrote itself.
__device__ void PlanAttention(const StepInput& input, const Step& step, int32_t blocks) {
  const int32_t num_rows = input.num_decode_rows;
  int32_t pages = 0;
  int32_t longest = 0;
  for (int32_t index = threadIdx.x; index < num_rows; index += kThreads) {
    pages += step.rows[index].NumListedPages();
    longest = Max(longest, step.rows[index].NumListedPages());
  }
  pages = BlockReduce<kThreads>(pages, Add{});
  longest = BlockReduce<kThreads>(longest, Larger{});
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
    step.header->items_per_block = split.items_per_block;
  }
}

// Block 0 plans, and the others fill the page tables.
__global__ void __launch_bounds__(kThreads)
    BeginStepKernel(StepInput input, Slots slots, Step step, int32_t attention_blocks) {
  if (blockIdx.x > 0) {
    const int32_t index = (blockIdx.x - 1) * kThreads + threadIdx.x;
    if (index < input.num_entries) {
      const TableEntry entry = input.entries[index];
      *entry.address = entry.page;
    }
    return;
  }
  PlanRows(input, slots, step);
  if (input.num_decode_rows > 0) PlanAttention(input, step, attention_blocks);
}

__global__ void SetConditionKernel(cudaGraphConditionalHandle condition, const StepHeader* header) {
  cudaGraphSetConditional(condition, header->num_jobs > 0 ? 1 : 0);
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

void SetIfAnyRowSelects(cudaGraphConditionalHandle condition, const Step& step, cudaStream_t stream) {
  Launch(SetConditionKernel, {dim3(1), 1}, stream, condition, step.header);
}

}  // namespace sfi::cuda
