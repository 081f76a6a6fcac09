#include "worker/cuda/step_runner.h"

#include <algorithm>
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
      max_drafts_(limits.max_drafts),
      batching_tokens_(ranks == nullptr ? limits.selector_tokens : 0),
      slots_(limits.max_num_seqs) {
  if (options.cuda_graphs && ranks == nullptr) graphs_.emplace(forward_, state, limits.max_num_seqs, stream);
  if (options.cuda_graphs) late_graphs_.emplace(forward_, ranks, limits, stream);
}

StepRunner::~StepRunner() { static_cast<void>(cudaStreamSynchronize(stream_)); }

void StepRunner::Submit(const StepPlan& plan) {
  SFI_CHECK(submitted_ - collected_ < kMaxStepsInFlight);
  SFI_CHECK(!plan.decode_slots.empty() || !plan.prefills.empty());
  PendingStep& step = steps_[submitted_++ % kMaxStepsInFlight];
  step.memory.Reset();
  for (const BlockCopy& copy : plan.state_copies) CopyState(copy);
  for (const SlotStart& start : plan.starts) StartSlot(start, step.memory);
  const std::span entries = ListTableEntries(plan, step.memory);
  const std::span rows = ListRows(plan, step);
  const BatchShape& batch = step.batch;
  step.awaited_masks = AssignMasks(plan, step, rows);
  // BeginStep reads these straight from host memory, which is quicker than a copy for so few bytes.
  const StepInput input{
      .entries = entries.data(),
      .rows = rows.data(),
      .num_entries = static_cast<int32_t>(entries.size()),
      .num_rows = batch.sampling_rows,
      .num_decode_rows = batch.decode_rows,
      .num_decode_tokens = batch.decode_tokens,
      .num_kv_heads = config_.num_kv_heads,
      .group_size = config_.group_size(),
      .is_boundary = state_.is_boundary,
      .batching_tokens = batching_tokens_,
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
  if (row.mode == DecodeMode::kDraft) {
    RowResult result{.slot = row.slot, .draft_tokens_read = first.tokens_read};
    for (const RowOutput& output : outputs.subspan(row.first_output, row.num_samples)) {
      result.choices.push_back({output.sampled_token, output.margin});
    }
    return result;
  }
  // The GPU has counted the tokens of a verify that stand.
  const int32_t count = row.mode == DecodeMode::kVerify ? first.num_tokens : row.num_samples;
  const bool non_finite = std::ranges::any_of(outputs.subspan(row.first_output, count), &RowOutput::non_finite);
  RowResult result{.slot = row.slot, .non_finite = non_finite};
  const size_t num_logits = row.logits.empty() ? 0 : config_.vocab_size;
  for (int32_t i = 0; !non_finite && i < count; ++i) {
    result.tokens.push_back(
        ToOutputToken(outputs[row.first_output + i], row.logits.subspan(i * num_logits, num_logits)));
  }
  return result;
}

void StepRunner::CopyState(const BlockCopy& copy) const {
  SFI_CHECK(config_.has_slot_state() && copy.from.store >= Store::kSlotStates && copy.to.store >= Store::kSlotStates);
  const auto copy_array = [&]<typename T>(T* StateStore::*array, int64_t count) {
    const auto address = [&](Block block) {
      return (block.store == Store::kSnapshots ? state_.unpaged.snapshots : state_.unpaged.slots).*array +
             block.index * count;
    };
    if (count == 0) return;
    SFI_CUDA_CHECK(
        cudaMemcpyAsync(address(copy.to), address(copy.from), count * sizeof(T), cudaMemcpyDeviceToDevice, stream_));
  };
  copy_array(&StateStore::heads, config_.num_state_heads());
  copy_array(&StateStore::rings, config_.num_ring_elements());
}

void StepRunner::StartSlot(const SlotStart& start, PinnedArena& memory) {
  const Slots& slots = state_.slots;
  SFI_CHECK(start.slot >= 0 && start.slot < std::ssize(slots_) && std::ssize(start.tokens) <= slots.max_tokens);
  SFI_CHECK(start.logit_biases.size() <= kMaxLogitBiases && start.policy.echo_pages <= kMaxEchoPages);
  const auto banned = start.sampling.min_tokens > 0 ? std::span(start.stop_tokens) : std::span<const int32_t>();
  SFI_CHECK(banned.size() <= kMaxStopTokens);
  slots_[start.slot] = {start.policy, start.prompt_length, start.prefill_length, start.return_logits,
                        start.scores_prompt};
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
  SFI_CHECK(plan.decode_roles.size() == plan.decode_slots.size());
  for (const DecodeRole& role : plan.decode_roles) batch.decode_tokens += role.NumTokens();
  int32_t samples = batch.decode_tokens;
  for (const PrefillChunk& chunk : plan.prefills) samples += CountSamples(chunk);
  const std::span rows = step.memory.Allocate<PlannedRow>(samples);
  int32_t next = 0;
  for (const DecodeRole& role : plan.decode_roles) {
    const int32_t slot = plan.decode_slots[batch.decode_rows];
    SFI_CHECK(std::ssize(role.drafts) <= max_drafts_ && role.NumTokens() > 0);
    step.rows.push_back({slot, role.mode, role.NumTokens(), next});
    PlannedRow& first = rows[next];
    for (int32_t offset = 0; offset < role.NumTokens(); ++offset, ++next) {
      const int32_t before = role.skipped + offset;
      const int32_t draft = before > 0 ? role.drafts[before - 1] : 0;
      rows[next] = {slot, 0, next, {role.mode, batch.decode_rows, role.NumTokens(), offset, before, draft}};
    }
    if (role.selection) {
      first.selected = role.selection->selected;
      first.replaces = role.selection->replaces;
    }
    batch.may_select |= role.selection || (role.mode == DecodeMode::kTriggered && slots_[slot].policy.sparse);
    ++batch.decode_rows;
  }
  batch.is_wide = batch.decode_tokens > batch.decode_rows;
  int32_t num_tokens = next;
  for (const PrefillChunk& chunk : plan.prefills) {
    const SlotInfo& slot = slots_[chunk.slot];
    const int32_t count = CountSamples(chunk);
    step.rows.push_back({.slot = chunk.slot, .num_samples = count, .first_output = count > 0 ? next : -1});
    num_tokens += chunk.end - chunk.begin;
    // Only a token with no more of its row to come changes the slot.
    for (int32_t left = count; left > 0; --left) {
      rows[next++] = {chunk.slot, chunk.end + 1 - left, num_tokens - left, {.row_tokens = left}};
    }
    if (chunk.end != slot.prefill_length || !slot.policy.PrefillSelectsAt(chunk.end)) continue;
    SFI_CHECK(chunk.end - chunk.begin >= kPromptQueries);
    batch.may_select = batch.prompt_selects = true;
  }
  batch.sampling_rows = next;
  return rows;
}

int32_t StepRunner::CountSamples(const PrefillChunk& chunk) const {
  const SlotInfo& slot = slots_[chunk.slot];
  return slot.scores_prompt ? chunk.end - chunk.begin : static_cast<int32_t>(chunk.end == slot.prefill_length);
}

size_t StepRunner::AssignMasks(const StepPlan& plan, const PendingStep& step, std::span<PlannedRow> rows) {
  int32_t num_masks = 0;
  for (const int32_t slot : plan.masked_slots) {
    const auto masked = std::ranges::find(step.rows, slot, &PendingRow::slot);
    SFI_CHECK(masked != step.rows.end() && masked->first_output >= 0 && masked->mode != DecodeMode::kDraft);
    for (PlannedRow& row : rows.subspan(masked->first_output, masked->num_samples)) row.mask = num_masks++;
  }
  return num_masks;
}

void StepRunner::Forward(const StepPlan& plan, BatchShape batch, PinnedArena& memory) {
  const bool only_decodes = plan.prefills.empty();
  if (graphs_.has_value() && only_decodes && !batch.is_wide) return graphs_->Run(batch.decode_rows);
  std::optional<PrefillBatch> prefill;
  if (!plan.prefills.empty()) {
    std::vector<SparseBlocks> sparse;
    sparse.reserve(plan.prefills.size());
    for (const auto& [slot, begin, end] : plan.prefills) {
      sparse.push_back(SparseBlocksOf(slots_[slot].policy, slots_[slot].prompt_length, begin, end));
    }
    batch.prefill = &prefill.emplace(config_, state_, plan.prefills, sparse, batch.num_tokens(), memory, stream_);
  }
  if (ranks_ != nullptr) {
    const StepHeader header = ReadHeader(memory);
    ranks_->Meet();
    batch.may_select = header.num_jobs > 0;
    batch.selector_exchanges = ranks_->ForSelection(header);
    batch.may_be_long = header.is_long;
  }
  if (late_graphs_.has_value() && only_decodes && !batch.selector_exchanges.any()) return late_graphs_->Run(batch);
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
  if (batch.is_wide) {
    AcceptDrafts(state_.slots, state_.step, state_.sampler, batch.decode_rows, step.outputs.data(), stream_);
  }
  for (PendingRow& row : step.rows) {
    if (row.first_output < 0 || !slots_[row.slot].return_logits || row.mode == DecodeMode::kDraft) continue;
    row.logits = step.memory.Allocate<float>(int64_t{config_.vocab_size} * row.num_samples);
    SFI_CUDA_CHECK(cudaMemcpyAsync(row.logits.data(), logits + int64_t{row.first_output} * config_.vocab_size,
                                   row.logits.size_bytes(), cudaMemcpyDeviceToHost, stream_));
  }
  SFI_CUDA_CHECK(cudaEventRecord(step.finished.get(), stream_));
}

}  // namespace sfi::cuda
