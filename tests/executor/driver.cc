#include "tests/executor/driver.h"

#include <algorithm>
#include <deque>
#include <list>
#include <numeric>
#include <random>

#include "base/check.h"
#include "tests/executor/shared_gpu_links.h"
#include "worker/cpu/cpu_executor.h"
#include "worker/cuda/cuda_executor.h"

namespace sfi {
namespace {

struct Running {
  const Job* job;
  Outcome* outcome;
  int32_t slot;
  int32_t prefill_length;
  int32_t length;  // without drafts, once the submitted steps have run
  bool started = false;
  std::vector<int32_t> packed_pages;
  std::vector<int32_t> drafts;  // since the last verify row
  int32_t draft_rows = 0;       // likewise
  int32_t verifies = 0;
  int32_t rows_in_flight = 0;
  bool has_selection = false;
  bool awaits_result = false;  // of a row with drafts

  bool prefilling() const { return length < prefill_length; }
  int32_t rows_left() const { return prefill_length + job->num_tokens - 1 - length; }
  bool fully_submitted() const { return rows_left() == 0; }
  // In the output, of the token that draft `index` is for.
  int32_t OutputIndex(size_t index) const { return length + 1 - prefill_length + static_cast<int32_t>(index); }

  int32_t AsScripted(int32_t draft) const {
    const int32_t index = OutputIndex(drafts.size());
    if (index >= std::ssize(job->forced) || job->sampling.forced_acceptance < 0) return draft;
    const bool stands = RandomBits(job->sampling.seed, index) % 100 < job->sampling.forced_acceptance * 100;
    return stands ? kStandingDraft : kFallingDraft;
  }

  DecodeRole NextRole(int32_t max_drafts) const {
    if (prefilling() || !job->policy.Verifies()) return {};
    const int32_t most = Min(max_drafts, rows_left() - 1);
    const int32_t wanted = job->draft_lengths[verifies % job->draft_lengths.size()];
    const bool goes_on = has_selection && draft_rows < wanted && std::ssize(drafts) < most;
    DecodeRole role{.mode = goes_on ? DecodeMode::kDraft : DecodeMode::kVerify, .drafts = drafts};
    for (int32_t i = 0; i < (goes_on ? job->riders : job->copies) && role.NumTokens() <= most - (goes_on ? 1 : 0);
         ++i) {
      role.drafts.push_back(job->foretold.at(OutputIndex(role.drafts.size())));
    }
    const std::vector<int32_t>& sizes = job->selection_sizes;
    const int32_t selected = sizes.empty() ? job->policy.selected : sizes[verifies % sizes.size()];
    if (goes_on) {
      role.skipped = static_cast<int32_t>(drafts.size());
    } else if (selected >= 0 && job->policy.WithSelected(selected).SelectsAt(length + 1)) {
      role.selection = {selected, has_selection};
    }
    return role;
  }
};

struct SubmittedRow {
  Running* running;
  bool samples;
  DecodeRole role;
};

int32_t Take(std::vector<int32_t>& free) {
  SFI_CHECK(!free.empty());
  const int32_t taken = free.back();
  free.pop_back();
  return taken;
}

class Driver {
 public:
  Driver(Executor& executor, std::span<const Job> jobs, const Schedule& schedule)
      : executor_(executor), jobs_(jobs), schedule_(schedule), outcomes_(jobs.size()) {
    std::mt19937 random(schedule.seed);
    const auto shuffled = [&](int32_t begin, int32_t end) {
      std::vector<int32_t> values(end - begin);
      std::iota(values.begin(), values.end(), begin);
      std::shuffle(values.begin(), values.end(), random);
      return values;
    };
    free_slots_ = shuffled(0, executor.limits().max_num_seqs);
    free_pages_ = shuffled(schedule.first_page, executor.limits().num_pages);
    for (const Job& job : jobs) {
      for (const int32_t page : job.cached_pages) std::erase(free_pages_, page);
    }
  }

  std::vector<Outcome> Run() {
    for (Admit(); !running_.empty(); Admit()) {
      if (std::ssize(in_flight_) == schedule_.steps_in_flight || !SubmitStep()) CollectStep();
    }
    return std::move(outcomes_);
  }

 private:
  void Admit() {
    for (; next_job_ < jobs_.size() && !free_slots_.empty() && std::ssize(running_) < schedule_.max_rows; ++next_job_) {
      const Job& job = jobs_[next_job_];
      running_.push_back({&job, &outcomes_[next_job_], Take(free_slots_),
                          static_cast<int32_t>(job.prompt.size() + job.earlier_output.size()),
                          static_cast<int32_t>(job.cached_pages.size()) * kPageTokens});
    }
  }

  bool SubmitStep() {
    StepPlan plan;
    std::vector<SubmittedRow> rows;
    std::vector<SubmittedRow> masked;
    std::vector<Running*> order;
    for (Running& running : running_) {
      if (!running.fully_submitted() && !running.awaits_result) order.push_back(&running);
    }
    std::stable_partition(order.begin(), order.end(), [](const Running* running) { return !running->prefilling(); });
    int32_t tokens_left = executor_.limits().max_num_batched_tokens;
    int64_t selector_left = executor_.limits().selector_tokens;
    int32_t samples_left = Max(executor_.limits().max_sampled_tokens, executor_.limits().max_num_seqs);
    for (Running* running : order) {
      const DecodeRole role = running->NextRole(executor_.limits().max_drafts);
      if (role.NumTokens() > Min(tokens_left, samples_left)) continue;
      const int32_t end = EndOfNextRow(*running, tokens_left);
      const bool samples = end >= running->prefill_length;
      const bool could_select = role.selection || (samples && running->job->policy.PrefillSelectsAt(end));
      const int32_t selector_tokens = could_select ? RoundUp(end, kPageTokens) : 0;
      if (end <= running->length || selector_tokens > selector_left) continue;
      tokens_left -= end - running->length + role.NumTokens() - 1;
      samples_left -= samples ? role.NumTokens() : 0;
      selector_left -= selector_tokens;
      AddRow(*running, role, end, could_select, plan);
      rows.push_back({running, samples, role});
      if (!samples || role.mode == DecodeMode::kDraft || !IsMasked(*running)) continue;
      masked.insert(masked.begin(), rows.back());  // not in the order of the rows
      plan.masked_slots.insert(plan.masked_slots.begin(), running->slot);
    }
    if (rows.empty()) return false;
    if (!std::exchange(has_submitted_, true)) plan.transfers = schedule_.transfers;
    plan.awaited_transfers = std::ssize(schedule_.transfers);
    executor_.Submit(plan);
    in_flight_.push_back(std::move(rows));
    if (masked.empty()) return true;
    while (in_flight_.size() > 1) CollectStep();
    std::vector<uint32_t> masks;
    for (const SubmittedRow& row : masked) AddMasks(row, masks);
    executor_.SupplyMasks(masks);
    return true;
  }

  // A verify in flight may return fewer tokens than planned, so the masks are chosen once earlier steps are collected.
  static void AddMasks(const SubmittedRow& row, std::vector<uint32_t>& masks) {
    const auto own =
        std::span(row.running->job->masks).subspan(row.running->outcome->tokens.size(), row.role.NumTokens());
    for (const std::vector<uint32_t>& mask : own) masks.insert(masks.end(), mask.begin(), mask.end());
  }

  static bool IsMasked(const Running& running) {
    const std::vector<std::vector<uint32_t>>& own = running.job->masks;
    const int32_t token = running.length - running.prefill_length;
    return token < std::ssize(own) && !own[token].empty();
  }

  bool HasSnapshots() const { return executor_.limits().num_snapshots > 0; }

  int32_t EndOfNextRow(const Running& running, int32_t tokens_left) const {
    if (!running.prefilling()) return running.length + 1;
    if (const int32_t pause = running.job->snapshot_at; HasSnapshots() && running.length < pause) {
      return Min(pause, running.length + Min(schedule_.chunk_tokens, tokens_left));
    }
    const int32_t left = running.prefill_length - running.length;
    const int32_t last_chunk = running.job->policy.PrefillSelectsAt(running.prefill_length) ? kPromptQueries : 1;
    if (left <= Min(Max(schedule_.chunk_tokens, last_chunk), tokens_left)) return running.prefill_length;
    return running.length + Min(Min(schedule_.chunk_tokens, tokens_left), left - last_chunk);
  }

  void AddRow(Running& running, const DecodeRole& role, int32_t end, bool could_select, StepPlan& plan) {
    const Job& job = *running.job;
    if (HasSnapshots() && running.length > 0) {
      const Block own{Store::kSlotStates, running.slot};
      const Block snapshot{Store::kSnapshots, 0};
      if (!running.started) plan.state_copies.push_back({snapshot, own});
      if (running.length == job.snapshot_at) plan.state_copies.push_back({own, snapshot});
    }
    if (!running.started) {
      SlotStart start{running.slot,           job.prompt,      static_cast<int32_t>(job.prompt.size()),
                      running.prefill_length, job.policy,      job.sampling,
                      job.logit_biases,       job.stop_tokens, job.return_logits};
      start.tokens.insert(start.tokens.end(), job.earlier_output.begin(), job.earlier_output.end());
      start.tokens.insert(start.tokens.end(), job.forced.begin(), job.forced.end());
      plan.starts.push_back(std::move(start));
      running.started = true;
    }
    std::vector<int32_t>& pages = running.outcome->context_pages;
    for (auto index = static_cast<int32_t>(pages.size());
         index < PagesFor(end + static_cast<int32_t>(role.drafts.size())); ++index) {
      pages.push_back(index < std::ssize(job.cached_pages) ? job.cached_pages[index] : Take(free_pages_));
      plan.context_pages.push_back({running.slot, index, pages.back()});
    }
    const Policy sized = role.selection ? job.policy.WithSelected(role.selection->selected) : job.policy;
    for (auto index = static_cast<int32_t>(running.packed_pages.size()); could_select && index < sized.PackedPages();
         ++index) {
      running.packed_pages.push_back(Take(free_pages_));
      plan.packed_pages.push_back({running.slot, index, running.packed_pages.back()});
    }
    if (running.prefilling()) {
      plan.prefills.push_back({running.slot, running.length, end});
    } else {
      plan.decode_slots.push_back(running.slot);
      plan.decode_roles.push_back(role);
      running.awaits_result = role.mode == DecodeMode::kDraft || !role.drafts.empty();
      running.has_selection |= role.selection.has_value();
      running.draft_rows = role.mode == DecodeMode::kDraft ? running.draft_rows + 1 : 0;
      running.verifies += role.mode == DecodeMode::kVerify ? 1 : 0;
    }
    ++running.rows_in_flight;
    if (role.mode != DecodeMode::kDraft) running.length = end;
  }

  void CollectStep() {
    SFI_CHECK(!in_flight_.empty());
    StepResult result = executor_.Collect();
    const std::vector<SubmittedRow> rows = std::move(in_flight_.front());
    in_flight_.pop_front();
    SFI_CHECK(result.rows.size() == rows.size());
    for (size_t i = 0; i < rows.size(); ++i) {
      RowResult& row = result.rows[i];
      Running& running = *rows[i].running;
      SFI_CHECK(row.slot == running.slot);
      const DecodeRole& role = rows[i].role;
      const auto count = static_cast<int32_t>(row.tokens.size());
      const bool returns = rows[i].samples && role.mode != DecodeMode::kDraft && !row.non_finite;
      SFI_CHECK(returns ? 1 <= count && count <= role.NumTokens() : count == 0);
      if (role.mode == DecodeMode::kDraft) {
        TakeDrafts(running, role, row);
      } else if (!role.drafts.empty()) {
        running.drafts.clear();
        std::ranges::copy(role.drafts, std::back_inserter(running.outcome->drafted));
      }
      if (running.rows_in_flight == 1) running.awaits_result = false;
      if (returns) {
        row.tokens.front().drafts = static_cast<int32_t>(role.drafts.size());
        row.tokens.front().accepted_drafts = count - 1;
        running.length += count - 1;
      }
      // How far such a row got is unknown, so its job ends.
      if (row.non_finite && !role.drafts.empty()) running.length += running.rows_left();
      running.outcome->non_finite_steps += row.non_finite ? 1 : 0;
      for (OutputToken& token : row.tokens) running.outcome->tokens.push_back(std::move(token));
      if (--running.rows_in_flight == 0 && running.fully_submitted()) Release(running);
    }
  }

  static void TakeDrafts(Running& running, const DecodeRole& role, const RowResult& row) {
    SFI_CHECK(std::ssize(row.choices) == role.NumTokens());
    running.outcome->draft_tokens_read.push_back(row.draft_tokens_read);
    for (const Choice& choice : row.choices) {
      running.outcome->choices.push_back(choice);
      running.drafts.push_back(running.AsScripted(choice.token));
      if (running.drafts.size() > role.drafts.size() || running.drafts.back() != role.drafts[running.drafts.size() - 1])
        return;
    }
  }

  void Release(const Running& running) {
    const std::vector<int32_t>& pages = running.outcome->context_pages;
    free_pages_.insert(free_pages_.end(), pages.begin() + std::ssize(running.job->cached_pages), pages.end());
    free_pages_.insert(free_pages_.end(), running.packed_pages.begin(), running.packed_pages.end());
    free_slots_.push_back(running.slot);
    running_.remove_if([slot = running.slot](const Running& other) { return other.slot == slot; });
  }

  Executor& executor_;
  std::span<const Job> jobs_;
  Schedule schedule_;
  std::vector<Outcome> outcomes_;
  size_t next_job_ = 0;
  std::vector<int32_t> free_slots_;
  std::vector<int32_t> free_pages_;
  std::list<Running> running_;
  std::deque<std::vector<SubmittedRow>> in_flight_;
  bool has_submitted_ = false;
};

}  // namespace

absl::Status CudaAvailable() {
#ifdef SFI_WITH_CUDA
  return CountCudaDevices().status();
#else
  return absl::UnimplementedError("this build has no CUDA executor");
#endif
}

absl::StatusOr<std::unique_ptr<Executor>> CreateTestExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                             const ModelWeights& weights,
                                                             const LoadProgressCallback& on_progress) {
  if (options.device == Device::kCpu) return CreateCpuExecutor(options, config, weights, on_progress);
#ifdef SFI_WITH_CUDA
  const int32_t ranks = options.tensor_parallel_size;
  if (ranks <= CountCudaDevices().value_or(1)) return CreateCudaExecutor(options, config, weights, on_progress);
  WorkerOptions without_graphs = options;
  without_graphs.cuda_graphs = false;
  return CreateCudaRanks(without_graphs, config, weights, on_progress, std::vector<int>(ranks, 0), LinkOnSharedGpu);
#else
  return CudaAvailable();
#endif
}

std::vector<Outcome> RunJobs(Executor& executor, std::span<const Job> jobs, const Schedule& schedule) {
  return Driver(executor, jobs, schedule).Run();
}

}  // namespace sfi
