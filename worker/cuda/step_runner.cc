#include "worker/cuda/step_runner.h"

#include <utility>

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
      .coverage = output.coverage >= 0 ? std::optional(output.coverage) : std::nullopt,
  };
}

}  // namespace

StepRunner::StepRunner(const ModelConfig& config, const WorkerOptions& options, const WorkerLimits& limits,
                       const DeviceWeights& weights, const DeviceState& state, const Blas& blas,
                       const RankExchanges* ranks, cudaStream_t stream)
    : config_(config),
      state_(state),
      ranks_(ranks),
      stream_(stream),
      forward_(config, weights, state, blas, ranks, stream, options.overlap_selection),
      slots_(limits.max_num_seqs) {
  if (options.cuda_graphs && ranks == nullptr) graphs_.emplace(forward_, state.step, limits.max_num_seqs, stream);
  if (options.cuda_graphs && ranks != nullptr) rank_graphs_.emplace(forward_, *ranks, limits.max_num_seqs, stream);
}

StepRunner::~StepRunner() { static_cast<void>(cudaStreamSynchronize(stream_)); }

void StepRunner::Submit(const StepPlan& plan) {
  SFI_CHECK(submitted_ - collected_ < kMaxStepsInFlight);
  SFI_CHECK(!plan.decode_slots.empty() || !plan.prefills.empty());
  PendingStep& step = steps_[submitted_++ % kMaxStepsInFlight];
  step.memory.Reset();
  for (const SlotStart& start : plan.starts) StartSlot(start, step.memory);
  const std::span entries = ListTableEntries(plan, step.memory);
  const std::span rows = ListRows(plan, step);
  const BatchShape& batch = step.batch;
  step.awaited_masks = AssignMasks(plan, rows.first(batch.sampling_rows));
  // BeginStep reads these straight from host memory, which is quicker than a copy for so few bytes.
  const StepInput input{
      .entries = entries.data(),
      .rows = rows.data(),
      .num_entries = static_cast<int32_t>(entries.size()),
      .num_rows = batch.sampling_rows,
      .num_decode_rows = batch.decode_rows,
      .segments_per_row = config_.num_kv_heads * TilesPerGroup(config_.group_size()),
      .is_boundary = state_.is_boundary,
      .num_verifies = batch.verifies,
  };
  BeginStep(input, state_.slots, state_.step, stream_);
  Forward(plan, batch, step.memory);
  if (ranks_ != nullptr) ranks_->Meet();
  if (step.awaited_masks == 0) SampleRows(step);
}

void StepRunner::SupplyMasks(std::span<const uint32_t> masks) {
  PendingStep& step = steps_[(submitted_ - 1) % kMaxStepsInFlight];
  SFI_CHECK(!masks.empty() && masks.size() == std::exchange(step.awaited_masks, 0) * MaskWords(config_.vocab_size));
  step.memory.Upload<uint32_t>(state_.sampler.masks, masks, stream_);
  SampleRows(step);
}

StepResult StepRunner::Collect() {
  SFI_CHECK(collected_ < submitted_);
  const PendingStep& step = steps_[collected_++ % kMaxStepsInFlight];
  SFI_CHECK(step.awaited_masks == 0);
  SFI_CUDA_CHECK(cudaEventSynchronize(step.finished.get()));
  StepResult result;
  result.rows.reserve(step.rows.size());
  for (const PendingRow& row : step.rows) result.rows.push_back(ResultOf(row, step.outputs));
  return result;
}

RowResult StepRunner::ResultOf(const PendingRow& row, std::span<const RowOutput> outputs) const {
  if (row.first_output < 0) return {.slot = row.slot};
  const RowOutput& first = outputs[row.first_output];
  if (row.role.gear == Gear::kDraft)
    return {.slot = row.slot, .draft_tokens_read = first.tokens_read, .draft = first.token};
  RowResult result{.slot = row.slot, .non_finite = first.non_finite != 0};
  const size_t num_logits = row.logits.empty() ? 0 : config_.vocab_size;
  for (int32_t i = 0; !result.non_finite && i < first.num_tokens; ++i) {
    result.tokens.push_back(
        ToOutputToken(outputs[row.first_output + i], row.logits.subspan(i * num_logits, num_logits)));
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

std::span<TableEntry> StepRunner::ListTableEntries(const StepPlan& plan, PinnedArena& memory) const {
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

  return entries;
}

std::span<PlannedRow> StepRunner::ListRows(const StepPlan& plan, PendingStep& step) const {
  BatchShape& batch = step.batch = {};
  step.rows.clear();
  for (size_t index = 0; index < plan.decode_slots.size(); ++index) {
    const PendingRow& row = step.rows.emplace_back(PendingRow{plan.decode_slots[index], plan.RoleOf(index)});
    SFI_CHECK(row.role.drafts >= 0 && row.role.drafts <= kMaxDrafts);
    (row.role.drafts == 0 ? batch.decode_rows : batch.verify_tokens) += row.role.NumTokens();
    batch.may_select |= slots_[row.slot].policy.sparse && row.role.gear != Gear::kDraft;
  }
  const std::span rows =
      step.memory.Allocate<PlannedRow>(batch.decode_rows + batch.verify_tokens + plan.prefills.size());
  int32_t next_decode = 0;
  int32_t next = batch.decode_rows;
  for (PendingRow& row : step.rows) {
    int32_t& index = row.role.drafts == 0 ? next_decode : next;
    row.first_output = index;
    for (int32_t i = 0; i <= row.role.drafts; ++i, ++index)
      rows[index] = {row.slot, 0, index, row.role, i, batch.verifies};
    batch.verifies += row.role.drafts > 0 ? 1 : 0;
  }
  int32_t num_tokens = next;
  for (const PrefillChunk& chunk : plan.prefills) {
    const SlotInfo& slot = slots_[chunk.slot];
    PendingRow& row = step.rows.emplace_back(PendingRow{chunk.slot});
    num_tokens += chunk.end - chunk.begin;
    if (chunk.end != slot.prefill_length) continue;
    row.first_output = next;
    rows[next++] = {chunk.slot, chunk.end, num_tokens - 1};
    if (!slot.policy.SelectsAt(chunk.end)) continue;
    SFI_CHECK(chunk.end - chunk.begin >= kPromptQueries);
    batch.may_select = batch.prompt_selects = true;
  }
  batch.sampling_rows = next;
  return rows;
}

size_t StepRunner::AssignMasks(const StepPlan& plan, std::span<PlannedRow> rows) const {
  if (plan.masked_slots.empty()) return 0;
  std::vector<int32_t> first_row(slots_.size(), -1);
  for (int32_t index = 0; index < std::ssize(rows); index += rows[index].role.NumTokens()) {
    first_row[rows[index].slot] = index;
  }
  int32_t num_masks = 0;
  for (const int32_t slot : plan.masked_slots) {
    const int32_t first = first_row.at(slot);
    SFI_CHECK(first >= 0 && rows[first].role.gear != Gear::kDraft);
    for (PlannedRow& row : rows.subspan(first, rows[first].role.NumTokens())) row.mask = num_masks++;
  }
  return num_masks;
}

void StepRunner::Forward(const StepPlan& plan, BatchShape batch, PinnedArena& memory) {
  const bool only_decodes = plan.prefills.empty() && batch.verifies == 0;
  if (graphs_.has_value() && only_decodes) return graphs_->Run(batch.decode_rows);
  std::optional<PrefillBatch> prefill;
  if (!plan.prefills.empty()) {
    batch.prefill = &prefill.emplace(config_, state_, plan.prefills, batch.num_tokens(), memory, stream_);
  }
  if (ranks_ != nullptr) {
    const StepHeader header = ReadHeader(memory);
    ranks_->Meet();
    batch.may_select = header.num_jobs > 0;
    batch.selector_exchanges = ranks_->ForSelection(header);
    if (rank_graphs_.has_value() && only_decodes && !batch.selector_exchanges.any()) {
      return rank_graphs_->Run(batch.decode_rows, batch.may_select || header.is_long);
    }
  }
  if (batch.decode_rows > 0) forward_.FindEchoes(batch.decode_rows);
  forward_.Run(batch);
}

StepHeader StepRunner::ReadHeader(PinnedArena& memory) const {
  StepHeader* header = memory.Allocate<StepHeader>(1).data();
  SFI_CUDA_CHECK(cudaMemcpyAsync(header, state_.step.header, sizeof(StepHeader), cudaMemcpyDeviceToHost, stream_));
  SFI_CUDA_CHECK(cudaStreamSynchronize(stream_));
  return *header;
}

void StepRunner::SampleRows(PendingStep& step) const {
  const BatchShape& batch = step.batch;
  step.outputs = step.memory.Allocate<RowOutput>(batch.sampling_rows);

  const float* logits = state_.activations.logits;
  if (batch.sampling_rows > 0) {
    Sample(logits, state_.slots, state_.step, state_.sampler, batch.sampling_rows, step.outputs.data(), stream_);
  }
  if (batch.verifies > 0) {
    AcceptDrafts(state_.slots, state_.step, state_.sampler, batch.verifies, step.outputs.data(), stream_);
  }
  for (PendingRow& row : step.rows) {
    if (row.first_output < 0 || !slots_[row.slot].return_logits || row.role.gear == Gear::kDraft) continue;
    row.logits = step.memory.Allocate<float>(int64_t{config_.vocab_size} * row.role.NumTokens());
    SFI_CUDA_CHECK(cudaMemcpyAsync(row.logits.data(), logits + int64_t{row.first_output} * config_.vocab_size,
                                   row.logits.size_bytes(), cudaMemcpyDeviceToHost, stream_));
  }
  SFI_CUDA_CHECK(cudaEventRecord(step.finished.get(), stream_));
}

}  // namespace sfi::cuda
