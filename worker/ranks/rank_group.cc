#include "worker/ranks/rank_group.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "worker/model/sharding.h"

namespace sfi {
namespace {

// Unlike a pool's, each of these threads always takes the same index, and all run at once.
class RankThreads {
 public:
  using Task = absl::FunctionRef<void(int32_t rank)>;

  explicit RankThreads(int32_t ranks) {
    for (int32_t rank = 0; rank < ranks; ++rank) threads_.emplace_back([this, rank] { Serve(rank); });
  }
  RankThreads(const RankThreads&) = delete;
  RankThreads& operator=(const RankThreads&) = delete;
  ~RankThreads() { Post(nullptr); }

  void RunOnAll(Task task) {
    Post(&task);
    std::unique_lock lock(mutex_);
    finished_.wait(lock, [this] { return unfinished_ == 0; });
  }

 private:
  void Post(const Task* task) {
    const std::scoped_lock lock(mutex_);
    task_ = task;
    unfinished_ = threads_.size();
    ++round_;
    posted_.notify_all();
  }

  void Serve(int32_t rank) {
    pthread_setname_np(pthread_self(), absl::StrCat("sfi-rank-", rank).c_str());
    std::unique_lock lock(mutex_);
    for (uint64_t round = 1;; ++round) {
      posted_.wait(lock, [&] { return round_ == round; });
      if (task_ == nullptr) return;
      const Task task = *task_;
      lock.unlock();
      task(rank);
      lock.lock();
      if (--unfinished_ == 0) finished_.notify_one();
    }
  }

  std::mutex mutex_;
  std::condition_variable posted_;
  std::condition_variable finished_;
  const Task* task_ = nullptr;  // null ends the threads
  size_t unfinished_ = 0;
  uint64_t round_ = 0;
  std::vector<std::jthread> threads_;  // last, so that they are joined first
};

// Adds up the ranks' progress. It is silent until each has given its total, so that the total never changes.
class ProgressSum {
 public:
  ProgressSum(int32_t ranks, const LoadProgressCallback& on_progress) : ranks_(ranks), on_progress_(on_progress) {}

  LoadProgressCallback CallbackOf(int32_t rank) {
    return [this, rank](int64_t loaded, int64_t total) {
      const std::scoped_lock lock(mutex_);
      ranks_[rank] = {loaded, total};
      Progress sum;
      for (const Progress& each : ranks_) {
        if (each.total == 0) return;
        sum = {sum.loaded + each.loaded, sum.total + each.total};
      }
      if (on_progress_) on_progress_(sum.loaded, sum.total);
    };
  }

 private:
  struct Progress {
    int64_t loaded = 0;
    int64_t total = 0;
  };

  std::mutex mutex_;
  std::vector<Progress> ranks_;
  const LoadProgressCallback& on_progress_;
};

// A plan must fit every rank, and devices can have unequal room.
void AddLimits(const WorkerLimits& rank, WorkerLimits& all) {
  all.num_pages = Min(all.num_pages, rank.num_pages);
  all.num_host_pages = Min(all.num_host_pages, rank.num_host_pages);
  all.max_model_len = Min(all.max_model_len, rank.max_model_len);
  all.selector_tokens = Min(all.selector_tokens, rank.selector_tokens);
  all.weight_bytes += rank.weight_bytes;
  all.page_bytes += rank.page_bytes;
  all.granted_bytes += rank.granted_bytes;
  all.read_bytes_per_s += rank.read_bytes_per_s;
}

bool RanksAgree(const RowResult& one, const RowResult& other) {
  const auto decisions = [](const OutputToken& token) {
    return std::tuple(token.token, token.sampled_token, token.kind, token.tokens_read);
  };
  return one.non_finite == other.non_finite && one.choices == other.choices &&
         one.draft_tokens_read == other.draft_tokens_read &&
         std::ranges::equal(one.tokens, other.tokens, {}, decisions, decisions);
}

// Each rank has measured its own query heads.
void AverageCoverage(std::span<StepResult> results) {
  for (size_t row = 0; row < results[0].rows.size(); ++row) {
    std::vector<OutputToken>& tokens = results[0].rows[row].tokens;
    for (size_t token = 0; token < tokens.size(); ++token) {
      if (!tokens[token].coverage) continue;
      float sum = 0;
      for (const StepResult& result : results) sum += result.rows[row].tokens[token].coverage.value_or(0);
      tokens[token].coverage = sum / static_cast<float>(results.size());
    }
  }
}

class RankGroup final : public Executor {
 public:
  explicit RankGroup(int32_t ranks) : ranks_(ranks), threads_(ranks) {}
  RankGroup(const RankGroup&) = delete;
  RankGroup& operator=(const RankGroup&) = delete;
  ~RankGroup() override {
    threads_.RunOnAll([this](int32_t rank) { ranks_[rank].reset(); });
  }

  absl::Status Start(absl::FunctionRef<absl::StatusOr<std::unique_ptr<Executor>>(int32_t rank)> create) {
    std::vector<absl::Status> statuses(ranks_.size());
    threads_.RunOnAll([&](int32_t rank) {
      absl::StatusOr<std::unique_ptr<Executor>> executor = create(rank);
      statuses[rank] = executor.status();
      if (executor.ok()) ranks_[rank] = *std::move(executor);
    });
    for (size_t rank = 0; rank < ranks_.size(); ++rank) {
      SFI_RETURN_IF_ERROR(At(absl::StrCat("rank ", rank), statuses[rank]));
    }
    limits_ = ranks_.front()->limits();
    for (const auto& rank : std::span(ranks_).subspan(1)) AddLimits(rank->limits(), limits_);
    limits_.device_name = absl::StrCat(ranks_.size(), " x ", limits_.device_name);
    return absl::OkStatus();
  }

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return ranks_.front()->preferred_steps_in_flight(); }

  void Submit(const StepPlan& plan) override {
    threads_.RunOnAll([&](int32_t rank) { ranks_[rank]->Submit(plan); });
  }
  void SupplyMasks(std::span<const uint32_t> masks) override {
    threads_.RunOnAll([&](int32_t rank) { ranks_[rank]->SupplyMasks(masks); });
  }
  StepResult Collect() override {
    std::vector<StepResult> results(ranks_.size());
    threads_.RunOnAll([&](int32_t rank) { results[rank] = ranks_[rank]->Collect(); });
    StepResult& first = results[0];
    for (const StepResult& result : results) {
      SFI_CHECK(std::ranges::equal(result.rows, first.rows, RanksAgree));
      first.finished_transfers = Min(first.finished_transfers, result.finished_transfers);
      first.host_memory_is_short |= result.host_memory_is_short;
    }
    AverageCoverage(results);
    return std::move(first);
  }

 private:
  WorkerLimits limits_;
  std::vector<std::unique_ptr<Executor>> ranks_;
  RankThreads threads_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Executor>> CreateRanks(const ModelConfig& config, const ModelWeights& weights,
                                                      std::vector<RankLinks> links,
                                                      const LoadProgressCallback& on_progress,
                                                      const RankFactory& create) {
  const auto ranks = static_cast<int32_t>(links.size());
  SFI_RETURN_IF_ERROR(CheckDivides(config, ranks));
  ProgressSum progress(ranks, on_progress);
  const auto create_rank = [&](int32_t rank) {
    return create({ShardConfig(config, ranks), ShardWeights(config, weights, rank, ranks), std::move(links[rank]),
                   progress.CallbackOf(rank)});
  };
  if (ranks == 1) return create_rank(0);
  auto group = std::make_unique<RankGroup>(ranks);
  SFI_RETURN_IF_ERROR(group->Start(create_rank));
  return group;
}

}  // namespace sfi
