#include "worker/cpu/cpu_executor.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "absl/strings/str_format.h"
#include "common/check.h"
#include "common/status_macros.h"
#include "kernels/cpu/echo.h"
#include "kernels/cpu/sampler.h"
#include "kernels/cpu/vector_math.h"
#include "worker/cpu/cpu_limits.h"
#include "worker/cpu/forward_pass.h"
#include "worker/cpu/host_resources.h"

namespace sfi {
namespace {

constexpr int32_t kNoPage = -1;

struct Slot {
  SlotStart request;        // its tokens grow as they are sampled
  int32_t length = 0;       // tokens forwarded
  int32_t selected_at = 0;  // see DecideStep
  std::vector<int32_t> context_pages;
  std::vector<int32_t> packed_pages;
};

std::span<const int32_t> AssignedPages(const std::vector<int32_t>& table, int32_t count) {
  SFI_CHECK(count <= std::ssize(table));
  const std::span<const int32_t> pages = std::span(table).first(count);
  SFI_CHECK(std::ranges::find(pages, kNoPage) == pages.end());
  return pages;
}

// Completes `token`, and gives the slot its next token. False if the logits are not finite.
bool Sample(std::span<const float> logits, Slot& slot, OutputToken& token) {
  SlotStart& request = slot.request;
  const double log_sum = LogSumExp(logits);
  const bool finite = std::isfinite(log_sum);
  if (finite) {
    const std::span<const int32_t> known = std::span(request.tokens).first(slot.length);
    token.sampled_token =
        SampleToken(logits, {request.sampling, request.logit_biases, request.stop_tokens,
                             known.first(request.prompt_length), known.subspan(request.prompt_length)});
  }
  if (std::ssize(request.tokens) == slot.length) request.tokens.push_back(token.sampled_token);
  if (!finite) return false;
  token.token = request.tokens[slot.length];
  token.logprob = static_cast<float>(logits[token.token] - log_sum);
  token.top_logprobs = TopLogprobs(logits, log_sum, request.sampling.top_logprobs);
  if (request.return_logits) token.logits.assign(logits.begin(), logits.end());
  return true;
}

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const WorkerOptions& options, WorkerLimits limits, const ModelConfig& config,
              std::unique_ptr<ThreadPool> threads, CpuWeights weights, KvPool pool)
      : limits_(std::move(limits)),
        is_boundary_(config.vocab_size),
        slots_(limits_.max_num_seqs),
        threads_(std::move(threads)),
        forward_(config, std::move(weights), std::move(pool), *threads_) {
    for (const int32_t token : options.boundary_tokens) {
      if (InVocabulary(token)) is_boundary_[token] = true;
    }
  }

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return 1; }

  void Submit(const StepPlan& plan) override {
    SFI_CHECK(std::ssize(results_) < kMaxStepsInFlight);
    for (const SlotStart& start : plan.starts) Start(start);
    for (const PageAssignment& entry : plan.context_pages) Assign(entry, SlotAt(entry.slot).context_pages);
    for (const PageAssignment& entry : plan.packed_pages) Assign(entry, SlotAt(entry.slot).packed_pages);

    Batch batch;
    StepResult& result = results_.emplace_back();
    for (const int32_t slot : plan.decode_slots) result.rows.push_back(AddDecode(slot, batch));
    for (const PrefillChunk& chunk : plan.prefills) result.rows.push_back(AddPrefill(chunk, batch));
    SFI_CHECK(!batch.rows.empty() && std::ssize(batch.tokens) <= limits_.max_num_batched_tokens);
    std::vector<bool> has_row(slots_.size());
    for (const RowResult& row : result.rows) {
      SFI_CHECK(!has_row[row.slot]);
      has_row[row.slot] = true;
    }

    const std::span<const float> logits = forward_.Run(batch);
    const size_t vocab_size = limits_.vocab_size;
    threads_->ForEach(static_cast<int32_t>(batch.sampled_rows.size()), [&](int32_t index) {
      RowResult& row = result.rows[batch.sampled_rows[index]];
      row.non_finite = !Sample(logits.subspan(index * vocab_size, vocab_size), slots_[row.slot], row.tokens.front());
      if (row.non_finite) row.tokens.clear();
    });
  }

  StepResult Collect() override {
    SFI_CHECK(!results_.empty());
    StepResult result = std::move(results_.front());
    results_.pop_front();
    return result;
  }

 private:
  bool InVocabulary(int32_t token) const { return token >= 0 && token < limits_.vocab_size; }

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
    SlotAt(start.slot) = {.request = start};
  }

  void Assign(const PageAssignment& entry, std::vector<int32_t>& table) const {
    SFI_CHECK(entry.index >= 0 && entry.page >= 0 && entry.page < limits_.num_pages);
    if (entry.index >= std::ssize(table)) table.resize(entry.index + 1, kNoPage);
    table[entry.index] = entry.page;
  }

  // Adds positions [begin, end) of a slot to the batch.
  AttentionRow& AddRow(Slot& slot, int32_t begin, int32_t end, Batch& batch) const {
    SFI_CHECK(0 <= begin && begin < end && end <= limits_.max_model_len && end <= std::ssize(slot.request.tokens));
    slot.length = end;
    batch.rows.push_back({.first_token = static_cast<int32_t>(batch.tokens.size()),
                          .num_tokens = end - begin,
                          .length = end,
                          .context_pages = AssignedPages(slot.context_pages, PagesFor(end)),
                          .packed_pages = slot.packed_pages});
    batch.tokens.insert(batch.tokens.end(), slot.request.tokens.begin() + begin, slot.request.tokens.begin() + end);
    return batch.rows.back();
  }

  // Makes the batch's last row select.
  static void AddSelection(Slot& slot, int32_t num_queries, Batch& batch) {
    AttentionRow& row = batch.rows.back();
    SFI_CHECK(num_queries <= row.num_tokens);
    row.packed_pages = AssignedPages(slot.packed_pages, slot.request.policy.PackedPages());
    batch.selections.push_back({static_cast<int32_t>(batch.rows.size()) - 1, num_queries, slot.request.policy});
    slot.selected_at = slot.length;
  }

  RowResult AddDecode(int32_t index, Batch& batch) {
    Slot& slot = SlotAt(index);
    SFI_CHECK(slot.length >= slot.request.prefill_length);
    batch.sampled_rows.push_back(static_cast<int32_t>(batch.rows.size()));
    AttentionRow& row = AddRow(slot, slot.length, slot.length + 1, batch);
    const Policy& policy = slot.request.policy;
    OutputToken token{.kind = DecideStep(policy, slot.length, slot.selected_at, is_boundary_[batch.tokens.back()]),
                      .context_tokens = slot.length,
                      .tokens_read = slot.length};
    if (IsRefresh(token.kind)) AddSelection(slot, 1, batch);
    if (token.kind == StepKind::kFast) {
      const FastView view = ViewOfFastStep(policy, slot.length, slot.selected_at);
      row.fast = view;
      row.echo_pages =
          FindEchoPages(std::span(slot.request.tokens).first(slot.length), view.window_start, policy.echo_pages);
      token.tokens_read = view.packed_tokens + kPageTokens * static_cast<int32_t>(row.echo_pages.size()) + slot.length -
                          view.window_start;
    }
    return {.slot = index, .tokens = {token}};
  }

  RowResult AddPrefill(const PrefillChunk& chunk, Batch& batch) {
    Slot& slot = SlotAt(chunk.slot);
    SFI_CHECK(chunk.end <= slot.request.prefill_length);
    AddRow(slot, chunk.begin, chunk.end, batch);
    if (chunk.end < slot.request.prefill_length) return {.slot = chunk.slot};
    batch.sampled_rows.push_back(static_cast<int32_t>(batch.rows.size()) - 1);
    if (slot.request.policy.SelectsAt(chunk.end)) AddSelection(slot, kPromptQueries, batch);
    const OutputToken token{.kind = StepKind::kPrefill, .context_tokens = chunk.end, .tokens_read = chunk.end};
    return {.slot = chunk.slot, .tokens = {token}};
  }

  WorkerLimits limits_;
  std::vector<bool> is_boundary_;
  std::vector<Slot> slots_;
  std::unique_ptr<ThreadPool> threads_;
  ForwardPass forward_;
  std::deque<StepResult> results_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> CreateCpuExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                            const ModelWeights& weights,
                                                            const LoadProgressCallback& on_progress) {
  SFI_ASSIGN_OR_RETURN(WorkerLimits limits, ChooseCpuLimits(options, config, weights, AvailableMemory()));
  absl::StatusOr<KvPool> pool = KvPool::Create(LayoutOf(config, limits.num_pages), options.kv_type);
  if (!pool.ok()) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("%s for the KV cache; set a lower --num-gpu-blocks-override than %d", pool.status().message(),
                        limits.num_pages));
  }
  auto threads = std::make_unique<ThreadPool>(options.cpu_threads > 0 ? options.cpu_threads
                                                                      : UsableCores() / Max(options.num_workers, 1));
  limits.device_name =
      absl::StrFormat("%s, %d thread%s", ProcessorName(), threads->size(), threads->size() == 1 ? "" : "s");
  SFI_ASSIGN_OR_RETURN(CpuWeights loaded, LoadCpuWeights(weights, *threads, on_progress));
  return std::make_unique<CpuExecutor>(options, std::move(limits), config, std::move(threads), std::move(loaded),
                                       *std::move(pool));
}

}  // namespace sfi
