#include "worker/cpu/cpu_executor.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/check.h"
#include "base/host_resources.h"
#include "base/status_macros.h"
#include "kernels/cpu/echo.h"
#include "worker/cpu/cpu_limits.h"
#include "worker/cpu/forward_pass.h"
#include "worker/cpu/slot.h"
#include "worker/model/footprint.h"
#include "worker/model/sharding.h"
#include "worker/ranks/rank_group.h"
#include "worker/ranks/thread_collective.h"

namespace sfi {
namespace {

constexpr int32_t kNoPage = -1;

// A row of the step, between its planning and its sampling.
struct PendingRow {
  int32_t slot = 0;
  DecodeRole role;
  int32_t first_sample = -1;  // its index in Batch::sampled_tokens, or -1 if the row does not sample
  int32_t refresh = -1;       // its index in Batch::selections, if it replaces a selection
  OutputToken first_token;    // how the row attended
  int32_t mask = -1;          // the index of its first mask
  int32_t scored = 0;         // the tokens of a chunk that scores its prompt
};

std::span<const int32_t> AssignedPages(const std::vector<int32_t>& table, int32_t count) {
  SFI_CHECK(count <= std::ssize(table));
  const std::span<const int32_t> pages = std::span(table).first(count);
  SFI_CHECK(std::ranges::find(pages, kNoPage) == pages.end());
  return pages;
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const WorkerOptions& options, WorkerLimits limits, const ModelConfig& config,
              std::unique_ptr<ThreadPool> threads, CpuWeights weights, KvPool pool, std::optional<KvPool> host_pool,
              RankLinks links)
      : limits_(std::move(limits)),
        is_boundary_(config.vocab_size),
        slots_(limits_.max_num_seqs),
        state_heads_(config.num_state_heads()),
        ring_elements_(config.num_ring_elements()),
        first_drifts_(config.FirstDrifts()),
        num_kv_heads_(config.num_kv_heads),
        slot_states_(limits_.max_num_seqs),
        snapshots_(limits_.num_snapshots),
        threads_(std::move(threads)),
        host_pool_(std::move(host_pool)),
        forward_(config, std::move(weights), std::move(pool), std::move(links), *threads_) {
    for (const int32_t token : options.boundary_tokens) {
      if (InVocabulary(token)) is_boundary_[token] = true;
    }
  }

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return 1; }

  void Submit(const StepPlan& plan) override {
    SFI_CHECK(std::ssize(results_) < kMaxStepsInFlight && unsampled_.empty());
    for (const BlockCopy& copy : plan.transfers) {
      PoolOf(copy.to.store).CopyPage(PoolOf(copy.from.store), copy.from.index, copy.to.index);
    }
    transfers_ += std::ssize(plan.transfers);
    for (const BlockCopy& copy : plan.state_copies) StateAt(copy.to) = StateAt(copy.from);
    for (const SlotStart& start : plan.starts) Start(start);
    for (const PageAssignment& entry : plan.context_pages) Assign(entry, SlotAt(entry.slot).context_pages);
    for (const PageAssignment& entry : plan.packed_pages) Assign(entry, SlotAt(entry.slot).packed_pages);

    Batch batch;
    std::vector<PendingRow> rows;
    rows.reserve(plan.decode_slots.size() + plan.prefills.size());
    SFI_CHECK(plan.decode_roles.size() == plan.decode_slots.size());
    for (size_t i = 0; i < plan.decode_slots.size(); ++i) {
      rows.push_back(AddDecode(plan.decode_slots[i], plan.decode_roles[i], batch));
    }
    for (const PrefillChunk& chunk : plan.prefills) rows.push_back(AddPrefill(chunk, batch));
    SFI_CHECK(!batch.rows.empty() && std::ssize(batch.tokens) <= limits_.max_num_batched_tokens);
    std::vector<bool> has_row(slots_.size());
    for (const PendingRow& row : rows) {
      SFI_CHECK(!has_row[row.slot]);
      has_row[row.slot] = true;
    }

    int32_t num_masks = 0;
    for (const int32_t slot : plan.masked_slots) {
      const auto row = std::ranges::find(rows, slot, &PendingRow::slot);
      SFI_CHECK(row != rows.end() && row->first_sample >= 0 && row->role.mode != DecodeMode::kDraft);
      row->mask = std::exchange(num_masks, num_masks + row->role.NumTokens());
    }

    logits_ = forward_.Run(batch);
    unsampled_ = std::move(rows);
    if (plan.masked_slots.empty()) SupplyMasks({});
  }

  void SupplyMasks(std::span<const uint32_t> masks) override {
    const std::vector<PendingRow> rows = std::exchange(unsampled_, {});
    SFI_CHECK(!rows.empty());
    StepResult& result = results_.emplace_back(StepResult{.finished_transfers = transfers_});
    result.rows.resize(rows.size());
    threads_->ForEach(static_cast<int32_t>(rows.size()),
                      [&](int32_t index) { result.rows[index] = Finish(rows[index], masks); });
  }

  StepResult Collect() override {
    SFI_CHECK(!results_.empty());
    StepResult result = std::move(results_.front());
    results_.pop_front();
    return result;
  }

 private:
  bool InVocabulary(int32_t token) const { return token >= 0 && token < limits_.vocab_size; }

  KvPool& PoolOf(Store store) {
    if (store == Store::kDevicePages) return forward_.pool();
    SFI_CHECK(store == Store::kHostPages && host_pool_);
    return *host_pool_;
  }

  RequestState& StateAt(Block block) {
    std::vector<RequestState>& states = block.store == Store::kSnapshots ? snapshots_ : slot_states_;
    SFI_CHECK(block.store >= Store::kSlotStates && block.index >= 0 && block.index < std::ssize(states));
    return states[block.index];
  }

  Slot& SlotAt(int32_t index) {
    SFI_CHECK(index >= 0 && index < std::ssize(slots_));
    return slots_[index];
  }

  void Start(const SlotStart& start) {
    SFI_CHECK(0 < start.prompt_length && start.prompt_length <= start.prefill_length &&
              start.prefill_length <= std::ssize(start.tokens));
    const auto valid = [this](int32_t token) { return InVocabulary(token); };
    SFI_CHECK(std::ranges::all_of(start.tokens, valid) && std::ranges::all_of(start.stop_tokens, valid) &&
              std::ranges::all_of(start.logit_biases, valid, &LogitBias::token));
    SlotAt(start.slot) = {.request = start, .given_tokens = static_cast<int32_t>(start.tokens.size())};
  }

  void Assign(const PageAssignment& entry, std::vector<int32_t>& table) const {
    SFI_CHECK(entry.index >= 0 && entry.page >= 0 && entry.page < limits_.num_pages);
    if (entry.index >= std::ssize(table)) table.resize(entry.index + 1, kNoPage);
    table[entry.index] = entry.page;
  }

  // Adds positions [begin, end) of a slot to the batch.
  AttentionRow& AddRow(Slot& slot, int32_t begin, int32_t end, Batch& batch) const {
    SFI_CHECK(0 <= begin && begin < end && end <= limits_.max_model_len && end <= std::ssize(slot.request.tokens));
    batch.rows.push_back({.first_token = static_cast<int32_t>(batch.tokens.size()),
                          .num_tokens = end - begin,
                          .length = end,
                          .context_pages = AssignedPages(slot.context_pages, PagesFor(end)),
                          .packed_pages = slot.packed_pages});
    batch.tokens.insert(batch.tokens.end(), slot.request.tokens.begin() + begin, slot.request.tokens.begin() + end);
    return batch.rows.back();
  }

  // Makes the batch's last row select at `length`, from the queries of the `num_queries` tokens that end there.
  void AddSelection(Slot& slot, int32_t length, int32_t num_queries, int32_t selected, Batch& batch) const {
    const Policy outgoing = slot.request.policy;
    const Policy& policy = slot.request.policy = outgoing.WithSelected(selected);
    SFI_CHECK(policy.SelectsAt(length));
    const AttentionRow& row = batch.rows.back();
    const int32_t skipped = length - num_queries - (row.length - row.num_tokens);
    SFI_CHECK(skipped >= 0);
    RowSelection selection{.queries = {.first_token = row.first_token + skipped,
                                       .num_tokens = num_queries,
                                       .length = length,
                                       .context_pages = row.context_pages,
                                       .packed_pages = AssignedPages(slot.packed_pages, policy.PackedPages())},
                           .budgets = &slot.budgets,
                           .adapts = policy.allocation == Allocation::kAdaptive};
    slot.budgets.Allocate(policy, length, slot.selected_at > 0, first_drifts_, num_kv_heads_);
    if (slot.selected_at > 0)
      selection.outgoing_window = ViewOfFastStep(outgoing, length, slot.selected_at).window_start;
    batch.selections.push_back(std::move(selection));
    slot.selected_at = length;
  }

  // Asks for the logits of the batch's last `count` tokens, and returns the index of the first.
  static int32_t AddSamples(int32_t count, Batch& batch) {
    const auto first = static_cast<int32_t>(batch.sampled_tokens.size());
    for (; count > 0; --count) batch.sampled_tokens.push_back(static_cast<int32_t>(batch.tokens.size()) - count);
    return first;
  }

  StepKind KindOf(const Slot& slot, const DecodeRole& role, int32_t length) const {
    if (role.mode == DecodeMode::kDraft) return StepKind::kFast;
    if (role.mode == DecodeMode::kVerify) return KindOfVerify(role.selection.has_value(), slot.selected_at > 0);
    return DecideStep(slot.request.policy, length, slot.selected_at, is_boundary_[slot.request.tokens[length - 1]]);
  }

  void CheckRole(const Slot& slot, const DecodeRole& role) const {
    SFI_CHECK(slot.length >= slot.request.prefill_length && std::ssize(role.drafts) <= limits_.max_drafts);
    SFI_CHECK(slot.request.policy.Verifies() ? role.mode != DecodeMode::kTriggered : role == DecodeRole{});
    SFI_CHECK(role.mode == DecodeMode::kDraft ? slot.selected_at > 0 && !role.selection : role.skipped == 0);
    int32_t position = slot.length;
    for (const int32_t draft : role.drafts) SFI_CHECK(++position < slot.given_tokens || InVocabulary(draft));
  }

  PendingRow AddDecode(int32_t index, const DecodeRole& role, Batch& batch) {
    Slot& slot = SlotAt(index);
    const Policy& policy = slot.request.policy;
    CheckRole(slot, role);
    slot.PlaceDrafts(role.drafts);
    const int32_t length = slot.length + role.skipped + 1;  // that the first query sees
    AttentionRow& row = AddRow(slot, length - 1, length - 1 + role.NumTokens(), batch);
    row.decodes = true;
    const int32_t unfolded = slot.length - std::exchange(slot.folded_length, slot.length);
    batch.state_rows.push_back(
        {{.first_token = row.first_token, .num_tokens = row.num_tokens, .folded = unfolded, .skipped = role.skipped},
         &slot_states_[index]});
    if (role.mode != DecodeMode::kDraft) slot.length = length;
    if (role.selection && !role.selection->replaces) slot.selected_at = 0;
    PendingRow pending{.slot = index, .role = role, .first_sample = AddSamples(role.NumTokens(), batch)};
    OutputToken& token = pending.first_token;
    token = {.kind = KindOf(slot, role, length), .context_tokens = length, .tokens_read = row.length};
    if (IsRefresh(token.kind)) {
      if (slot.selected_at > 0) pending.refresh = static_cast<int32_t>(batch.selections.size());
      AddSelection(slot, length, 1, role.selection ? role.selection->selected : policy.selected, batch);
    }
    if (token.kind == StepKind::kFast) {
      const FastView view = ViewOfFastStep(policy, length, slot.selected_at);
      row.fast = view;
      if (policy.DiffersByLayer()) batch.uneven_rows.push_back({batch.rows.size() - 1, &slot.budgets});
      row.echo_pages =
          FindEchoPages(std::span(slot.request.tokens).first(length), view.window_start, policy, role.NumTokens());
      token.tokens_read = view.packed_tokens + view.summaries +
                          kPageTokens * static_cast<int32_t>(row.echo_pages.size()) + row.length - view.window_start;
    }
    return pending;
  }

  PendingRow AddPrefill(const PrefillChunk& chunk, Batch& batch) {
    Slot& slot = SlotAt(chunk.slot);
    SFI_CHECK(chunk.end <= slot.request.prefill_length);
    AttentionRow& row = AddRow(slot, chunk.begin, chunk.end, batch);
    row.sparse = SparseBlocksOf(slot.request.policy, slot.request.prompt_length, chunk.begin, chunk.end);
    RequestState& state = slot_states_[chunk.slot];
    if (chunk.begin == 0) state = {std::vector<DeltaHead>(state_heads_), std::vector<float>(ring_elements_)};
    SFI_CHECK(state.heads.size() == state_heads_ && state.rings.size() == ring_elements_);
    batch.state_rows.push_back(
        {{.first_token = row.first_token, .num_tokens = row.num_tokens, .is_prefill = true}, &state});
    slot.length = slot.folded_length = chunk.end;
    if (const int32_t size = chunk.end - chunk.begin; slot.request.scores_prompt) {
      return {.slot = chunk.slot, .first_sample = AddSamples(size, batch), .scored = size};
    }
    if (chunk.end < slot.request.prefill_length) return {.slot = chunk.slot};
    const Policy& policy = slot.request.policy;
    if (policy.PrefillSelectsAt(chunk.end)) AddSelection(slot, chunk.end, kPromptQueries, policy.selected, batch);
    return {.slot = chunk.slot,
            .first_sample = AddSamples(1, batch),
            .first_token = {.kind = StepKind::kPrefill, .context_tokens = chunk.end, .tokens_read = chunk.end}};
  }

  // Rows finish on several threads at once.
  RowResult Finish(const PendingRow& row, std::span<const uint32_t> masks) {
    if (row.first_sample < 0) return {.slot = row.slot};
    const size_t vocab_size = limits_.vocab_size;
    const auto logits =
        logits_.subspan(row.first_sample * vocab_size, Max(row.role.NumTokens(), row.scored) * vocab_size);
    Slot& slot = slots_[row.slot];
    if (row.scored > 0) {
      std::vector<OutputToken> scores = slot.Score(logits, row.scored);
      return {.slot = row.slot, .non_finite = scores.empty(), .tokens = std::move(scores)};
    }
    if (row.role.mode == DecodeMode::kDraft) {
      return {
          .slot = row.slot, .draft_tokens_read = row.first_token.tokens_read, .choices = slot.Draft(logits, row.role)};
    }
    const int64_t words = MaskWords(limits_.vocab_size);
    SFI_CHECK(row.mask < 0 || (row.mask + row.role.NumTokens()) * words <= std::ssize(masks));
    std::vector<OutputToken> tokens =
        slot.Sample(logits, row.role.drafts, row.first_token, row.mask < 0 ? nullptr : &masks[row.mask * words]);
    if (tokens.empty()) return {.slot = row.slot, .non_finite = true};
    if (row.refresh >= 0) tokens.front().coverage = forward_.coverage(row.refresh);
    return {.slot = row.slot, .tokens = std::move(tokens)};
  }

  WorkerLimits limits_;
  std::vector<bool> is_boundary_;
  std::vector<Slot> slots_;
  size_t state_heads_, ring_elements_;
  std::vector<float> first_drifts_;
  int32_t num_kv_heads_;
  std::vector<RequestState> slot_states_, snapshots_;  // each is empty until it is used
  std::unique_ptr<ThreadPool> threads_;
  std::optional<KvPool> host_pool_;
  int64_t transfers_ = 0;  // each is finished at once
  ForwardPass forward_;
  std::vector<PendingRow> unsampled_;  // of the step that waits for its masks
  std::span<const float> logits_;      // of the latest step
  std::deque<StepResult> results_;
};

// `limits` are the whole worker's.
absl::StatusOr<std::unique_ptr<Executor>> CreateRank(const WorkerOptions& options, WorkerLimits limits,
                                                     RankSetup rank) {
  const KvLayout layout = LayoutOf(rank.config, limits.num_pages);
  absl::StatusOr<KvPool> pool = KvPool::Create(layout, options.kv_type);
  if (!pool.ok()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s for the KV cache; set a lower --num-gpu-blocks-override than %d", pool.status().message(),
                        limits.num_pages));
  }
  std::optional<KvPool> host_pool;
  if (limits.num_host_pages > 0) {
    SFI_ASSIGN_OR_RETURN(host_pool, KvPool::Create(LayoutOf(rank.config, limits.num_host_pages), options.kv_type));
  }
  const int32_t cores = options.cpu_threads > 0 ? options.cpu_threads : UsableCores() / Max(options.num_workers, 1);
  auto threads = std::make_unique<ThreadPool>(cores / options.tensor_parallel_size);
  limits.device_name =
      absl::StrFormat("%s, %d thread%s", ProcessorName(), threads->size(), threads->size() == 1 ? "" : "s");
  limits.page_bytes = layout.PageBytes(options.kv_type);
  limits.weight_bytes = FootprintOf(rank.config, rank.weights, Device::kCpu).step_bytes;
  SFI_ASSIGN_OR_RETURN(CpuWeights loaded, LoadCpuWeights(rank.config, rank.weights, *threads, rank.on_progress));
  return std::make_unique<CpuExecutor>(options, std::move(limits), rank.config, std::move(threads), std::move(loaded),
                                       *std::move(pool), std::move(host_pool), std::move(rank.links));
}

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> CreateCpuExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                            const ModelWeights& weights,
                                                            const LoadProgressCallback& on_progress) {
  const int32_t ranks = options.tensor_parallel_size;
  SFI_RETURN_IF_ERROR(CheckDivides(config, ranks));
  SFI_ASSIGN_OR_RETURN(const WorkerLimits limits, ChooseCpuLimits(options, config, weights, ReadHostMemory()));
  return CreateRanks(config, weights, LinkThreads(ranks, KvReplicas(config, ranks)), on_progress,
                     [&](RankSetup rank) { return CreateRank(options, limits, std::move(rank)); });
}

}  // namespace sfi
