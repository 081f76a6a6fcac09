#include "worker/cuda/step_runner.h"

#include <algorithm>

namespace sfi::cuda {
namespace {

OutputToken ToOutputToken(const RowOutput& output, std::span<const float> logits) {
  return {
      .token = output.token,
      .sampled_token = output.sampled_token,
      .logprob = output.logprob,
      .kind = output.kind,
      .context_tokens = output.context_tokens,
      .tokens_read = output.tokens_read,
      .top_logprobs = {output.top, output.top + output.num_top},
      .logits = {logits.begin(), logits.end()},
  };
}

}  // namespace

StepRunner::StepRunner(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                       const DeviceWeights& weights, const DeviceState& state, const Blas& blas, cudaStream_t stream)
    : config_(config),
      state_(state),
      stream_(stream),
      forward_(config, weights, state, blas, stream, options.overlap_selection),
      slots_(limits.max_num_seqs) {
  if (options.cuda_graphs) graphs_.emplace(forward_, state.step, limits.max_num_seqs, stream);
}

StepRunner::~StepRunner() { static_cast<void>(cudaStreamSynchronize(stream_)); }

void StepRunner::Submit(const StepPlan& plan) {
  SFI_CHECK(submitted_ - collected_ < kMaxStepsInFlight);
  SFI_CHECK(!plan.decode_slots.empty() || !plan.prefills.empty());
  PendingStep& step = steps_[submitted_++ % kMaxStepsInFlight];
  step.memory.Reset();
  for (const SlotStart& start : plan.starts) StartSlot(start, step.memory);
  const StepInput input = DescribeStep(plan, step.memory);
  BeginStep(input, state_.slots, state_.step, stream_);
  if (plan.prefills.empty()) {
    RunDecodeOnly(plan);
  } else {
    RunWithPrefill(plan, input.num_rows, step.memory);
  }
  SampleRows(plan, input.num_rows, step);
  SFI_CUDA_CHECK(cudaEventRecord(step.finished.get(), stream_));
}

StepResult StepRunner::Collect() {
  SFI_CHECK(collected_ < submitted_);
  const PendingStep& step = steps_[collected_++ % kMaxStepsInFlight];
  SFI_CUDA_CHECK(cudaEventSynchronize(step.finished.get()));
  StepResult result;
  result.rows.reserve(step.rows.size());
  for (const PendingRow& pending : step.rows) {
    RowResult& row = result.rows.emplace_back();
    row.slot = pending.slot;
    if (pending.output == nullptr) continue;
    row.non_finite = pending.output->non_finite != 0;
    if (!row.non_finite) row.tokens.push_back(ToOutputToken(*pending.output, pending.logits));
  }
  return result;
}

void StepRunner::StartSlot(const SlotStart& start, PinnedArena& memory) {
  const Slots& slots = state_.slots;
  SFI_CHECK(start.slot >= 0 && start.slot < std::ssize(slots_) && std::ssize(start.tokens) <= slots.max_tokens);
  SFI_CHECK(start.logit_biases.size() <= kMaxLogitBiases && start.policy.echo_pages <= kMaxEchoPages);
  const auto banned = start.sampling.min_tokens > 0 ? std::span(start.stop_tokens) : std::span<const int32_t>();
  SFI_CHECK(banned.size() <= kMaxStopTokens);
  slots_[start.slot] = {start.policy, start.prefill_length, start.return_logits};
  const SlotState state{
      .policy = start.policy,
      .sampling = start.sampling,
      .prompt_length = start.prompt_length,
      .known_length = static_cast<int32_t>(start.tokens.size()),
      .num_biases = static_cast<int32_t>(start.logit_biases.size()),
      .num_stop_tokens = static_cast<int32_t>(banned.size()),
  };
  memory.Upload<SlotState>(slots.states + start.slot, {&state, 1}, stream_);
  memory.Upload<int32_t>(slots.Tokens(start.slot), start.tokens, stream_);
  memory.Upload<LogitBias>(slots.Biases(start.slot), start.logit_biases, stream_);
  memory.Upload<int32_t>(slots.StopTokens(start.slot), banned, stream_);
  if (start.sampling.HasPenalties()) CountSlotTokens(slots, start.slot, start.prefill_length, stream_);
}

// BeginStep reads this straight from host memory, which is quicker than a copy for so few bytes.
StepInput StepRunner::DescribeStep(const StepPlan& plan, PinnedArena& memory) const {
  const Slots& slots = state_.slots;
  const std::span entries = memory.Allocate<TableEntry>(plan.context_pages.size() + plan.packed_pages.size());
  auto entry = entries.begin();
  const auto add_entries = [&](const std::vector<PageAssignment>& assignments, int32_t* table, int32_t width) {
    for (const auto& [slot, index, page] : assignments) {
      SFI_CHECK(index < width && page < state_.pool.layout.num_pages);
      *entry++ = {table + int64_t{slot} * width + index, page};
    }
  };
  add_entries(plan.context_pages, slots.context_pages, slots.max_context_pages);
  add_entries(plan.packed_pages, slots.packed_pages, slots.max_packed_pages);

  const std::span rows = memory.Allocate<PlannedRow>(plan.decode_slots.size() + plan.prefills.size());
  int32_t num_rows = 0;
  int32_t num_tokens = 0;
  for (const int32_t slot : plan.decode_slots) rows[num_rows++] = {slot, 0, num_tokens++};
  for (const PrefillChunk& chunk : plan.prefills) {
    num_tokens += chunk.end - chunk.begin;
    if (EndsPrefill(chunk)) rows[num_rows++] = {chunk.slot, chunk.end, num_tokens - 1};
  }
  return {
      .entries = entries.data(),
      .rows = rows.data(),
      .num_entries = static_cast<int32_t>(entries.size()),
      .num_rows = num_rows,
      .num_decode_rows = static_cast<int32_t>(plan.decode_slots.size()),
      .segments_per_row = config_.num_kv_heads * TilesPerGroup(config_.group_size()),
      .is_boundary = state_.is_boundary,
  };
}

bool StepRunner::AnyDecodeRowIsSparse(const StepPlan& plan) const {
  return std::ranges::any_of(plan.decode_slots, [&](int32_t slot) { return slots_[slot].policy.sparse; });
}

void StepRunner::RunDecodeOnly(const StepPlan& plan) const {
  const auto rows = static_cast<int32_t>(plan.decode_slots.size());
  if (graphs_.has_value()) return graphs_->Run(rows);
  forward_.FindEchoes(rows);
  forward_.Run({.decode_rows = rows, .sampling_rows = rows, .may_select = AnyDecodeRowIsSparse(plan)});
}

void StepRunner::RunWithPrefill(const StepPlan& plan, int32_t sampling_rows, PinnedArena& memory) const {
  BatchShape batch{.decode_rows = static_cast<int32_t>(plan.decode_slots.size()), .sampling_rows = sampling_rows};
  for (const PrefillChunk& chunk : plan.prefills) {
    if (EndsPrefill(chunk) && slots_[chunk.slot].policy.SelectsAt(chunk.end)) {
      SFI_CHECK(chunk.end - chunk.begin >= kPromptQueries);
      batch.prompt_selects = true;
    }
  }
  const PrefillBatch prefill(config_, state_, plan.prefills, batch.decode_rows, memory, stream_);
  batch.prefill = &prefill;
  batch.may_select = batch.prompt_selects || AnyDecodeRowIsSparse(plan);
  if (batch.decode_rows > 0) forward_.FindEchoes(batch.decode_rows);
  forward_.Run(batch);
}

void StepRunner::SampleRows(const StepPlan& plan, int32_t sampling_rows, PendingStep& step) const {
  const std::span outputs = step.memory.Allocate<RowOutput>(sampling_rows);
  const float* logits = state_.activations.logits;
  if (sampling_rows > 0) {
    Sample(logits, state_.slots, state_.step, state_.sampler, sampling_rows, outputs.data(), stream_);
  }
  step.rows.clear();
  int64_t sampled = 0;
  const auto add_row = [&](int32_t slot, bool samples) {
    PendingRow& row = step.rows.emplace_back(PendingRow{.slot = slot});
    if (!samples) return;
    row.output = &outputs[sampled];
    if (slots_[slot].return_logits) {
      row.logits = step.memory.Allocate<float>(config_.vocab_size);
      SFI_CUDA_CHECK(cudaMemcpyAsync(row.logits.data(), logits + sampled * config_.vocab_size, row.logits.size_bytes(),
                                     cudaMemcpyDeviceToHost, stream_));
    }
    ++sampled;
  };
  for (const int32_t slot : plan.decode_slots) add_row(slot, true);
  for (const PrefillChunk& chunk : plan.prefills) add_row(chunk.slot, EndsPrefill(chunk));
}

}  // namespace sfi::cuda
