#include "server/pool/worker_pool.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "common/kv_salt.h"
#include "server/dispatch/prefix_memory.h"
#include "server/dispatch/worker_choice.h"
#include "server/pool/worker_process.h"

namespace sfi {
namespace {

constexpr int32_t kMaxTimesSent = 3;  // so that a request which kills workers cannot go on doing it
constexpr std::chrono::milliseconds kWatchInterval{100};
constexpr std::chrono::duration<double> kLongestSilentLoad{600};  // warm-up reports no progress

void EndRequest(const PooledRequest& request, int32_t worker, const absl::Status& error) {
  const auto now = std::chrono::steady_clock::now();
  const FinishReason reason = request.cancelled ? FinishReason::kCancelled : FinishReason::kError;
  request.sink->OnUpdate({.id = request.id, .finish = reason, .error = error}, {worker, now, now});
}

}  // namespace

struct WorkerPool::Worker {
  int32_t index = 0;
  WorkerState state = WorkerState::kStarting;
  bool stalled = false;              // until it is up again
  WorkerProcess* process = nullptr;  // owned by its supervising thread
  std::optional<WorkerLimits> limits;
  wire::LoadProgress progress;
  WorkerLoad load;
  RequestTable requests;
  PrefixMemory prefixes;
  std::condition_variable has_outgoing;
  // Counted in the watcher's rounds and not by the clock, so that pausing the server does not condemn its workers.
  std::chrono::milliseconds silence{0};
  Clock::time_point last_report;

  int64_t Running() const { return std::min<int64_t>(load.running, requests.size()); }

  WorkerStanding Standing(const std::vector<uint64_t>& sought) const {
    WorkerStanding standing{.state = state, .requests = requests.size(), .tokens = requests.tokens()};
    if (limits) {
      standing.max_requests = limits->max_num_seqs;
      standing.max_tokens = int64_t{limits->num_pages} * kPageTokens;
      standing.prefix_tokens = prefixes.MatchingTokens(sought);
    }
    return standing;
  }
};

WorkerPool::WorkerPool(PoolOptions options, Metrics& metrics, std::function<void()> on_change)
    : options_(std::move(options)), metrics_(metrics), on_change_(std::move(on_change)) {
  for (int32_t index = 0; index < options_.worker.num_workers; ++index) {
    workers_.emplace_back(std::make_unique<Worker>())->index = index;
  }
  for (const auto& worker : workers_) threads_.emplace_back([this, own = worker.get()] { Supervise(*own); });
  threads_.emplace_back([this] { WatchForStalls(); });
}

WorkerPool::~WorkerPool() { Stop(); }

void WorkerPool::Stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    for (const auto& worker : workers_) {
      if (worker->process == nullptr) continue;
      // A worker that is loading does not watch its stream.
      worker->state == WorkerState::kUp ? worker->process->channel().Shutdown() : worker->process->Kill();
    }
  }
  stop_signal_.notify_all();
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
  for (const auto& worker : workers_) Evacuate(*worker);  // what was waiting for a restart
}

PoolStatus WorkerPool::status() const {
  const std::lock_guard lock(mutex_);
  PoolStatus status{.started = started_};
  for (const auto& worker : workers_) {
    status.progress.loaded_bytes += worker->progress.loaded_bytes;
    status.progress.total_bytes =
        std::max(status.progress.total_bytes, worker->progress.total_bytes * std::ssize(workers_));
    status.any_up |= worker->state == WorkerState::kUp;
    status.stuck |= worker->stalled || worker->state == WorkerState::kFailing;
  }
  status.stuck &= !status.any_up;
  return status;
}

PoolLoad WorkerPool::load() const {
  const std::lock_guard lock(mutex_);
  PoolLoad load;
  for (const auto& worker : workers_) {
    if (!worker->limits) continue;
    load.requests += worker->requests.size();
    load.running += worker->Running();
    load.max_running += worker->limits->max_num_seqs;
    load.referenced_pages += worker->load.referenced_pages;
    load.pages += worker->limits->num_pages;
  }
  return load;
}

absl::Status WorkerPool::Submit(TokenRequest request, std::shared_ptr<UpdateSink> sink) {
  const std::vector<uint64_t> prefixes = PrefixesOf(request);
  PooledRequest pooled{
      .id = request.id, .sink = std::move(sink), .submitted = Clock::now(), .tokens = std::ssize(request.prompt)};
  pooled.request = std::make_shared<const TokenRequest>(std::move(request));
  const std::lock_guard lock(mutex_);
  return Place(pooled, prefixes);
}

std::vector<uint64_t> WorkerPool::PrefixesOf(const TokenRequest& request) const {
  if (workers_.size() == 1 || !options_.worker.prefix_caching) return {};
  return PrefixHashes(KvSalt(request), request.prompt);
}

absl::Status WorkerPool::Place(const PooledRequest& request, const std::vector<uint64_t>& prefixes) {
  if (stopping_) return absl::UnavailableError("the server is shutting down");
  std::vector<WorkerStanding> standings;
  standings.reserve(workers_.size());
  for (const auto& worker : workers_) standings.push_back(worker->Standing(prefixes));
  const std::optional<int32_t> chosen = ChooseWorker(standings);
  if (!chosen) return absl::UnavailableError("no worker is running, and restarts are failing; see the server's log");
  Worker& worker = *workers_[*chosen];
  worker.requests.Add(request);
  const int64_t host_tokens = worker.limits ? int64_t{worker.limits->num_host_pages} * kPageTokens : 0;
  worker.prefixes.Remember(prefixes, standings[*chosen].max_tokens + host_tokens);
  worker.has_outgoing.notify_one();
  PublishLoad(worker);
  return absl::OkStatus();
}

void WorkerPool::Cancel(RequestId id) {
  std::unique_lock lock(mutex_);
  for (const auto& worker : workers_) {
    if (const std::optional<PooledRequest> unsent = worker->requests.Cancel(id)) {
      PublishLoad(*worker);
      lock.unlock();
      EndRequest(*unsent, worker->index, absl::OkStatus());
      return;
    }
    if (worker->requests.HasOutgoing()) worker->has_outgoing.notify_one();
  }
}

void WorkerPool::PublishLoad(const Worker& worker) {
  metrics_.SetRequests(worker.index, worker.Running(), worker.requests.size() - worker.Running());
  if (worker.limits) {
    metrics_.SetKvUsage(worker.index, static_cast<double>(worker.load.referenced_pages) / worker.limits->num_pages);
  }
}

void WorkerPool::Supervise(Worker& worker) {
  RestartBackoff backoff;
  while (true) {
    Clock::duration uptime{0};
    const absl::Status ending = Run(worker, uptime);
    std::unique_lock lock(mutex_);
    // A first start that fails is the user's to fix.
    if (stopping_ || !worker.limits) return;
    const auto delay = backoff.Next(std::chrono::duration_cast<RestartBackoff::Duration>(uptime));
    spdlog::error("restarting worker {} in {} ms: {}", worker.index, delay.count(), std::string{ending.message()});
    if (stop_signal_.wait_for(lock, delay, [this] { return stopping_; })) return;
    metrics_.CountRestart(worker.index);
  }
}

absl::Status WorkerPool::Run(Worker& worker, Clock::duration& uptime) {
  const absl::StatusOr<std::unique_ptr<WorkerProcess>> process =
      WorkerProcess::Spawn(options_.program, options_.relays_logs);
  const absl::StatusOr<WorkerLimits> limits = process.ok() ? Load(worker, **process) : process.status();
  {
    const std::lock_guard lock(mutex_);
    NoteStart(worker, limits);
  }
  if (limits.ok()) {
    on_change_();
    const Clock::time_point began = Clock::now();
    Exchange(worker, **process);
    uptime = Clock::now() - began;
  }
  Evacuate(worker);
  on_change_();
  // Waiting for the exit also means that the device's memory is free for the next process.
  return limits.ok() ? absl::UnavailableError(absl::StrCat("it ", (*process)->Stop())) : limits.status();
}

absl::StatusOr<WorkerLimits> WorkerPool::Load(Worker& worker, WorkerProcess& process) {
  spdlog::info("worker {} is process {}", worker.index, process.pid());
  WorkerOptions options = options_.worker;
  options.worker_index = worker.index;
  {
    const std::lock_guard lock(mutex_);
    if (stopping_) process.Kill();
    worker.process = &process;
    worker.silence = {};
    if (worker.limits) {
      // A restart must not settle for less: requests are validated against the first start's context, and `auto` would
      // hide a GPU that has failed behind a CPU that is ready and far too slow.
      options.max_model_len = worker.limits->max_model_len;
      options.device = worker.limits->device;
      options.is_restart = true;
    }
  }
  return process.Start(options, [&](const wire::LoadProgress& progress) {
    {
      const std::lock_guard lock(mutex_);
      worker.silence = {};
      if (!started_) worker.progress = progress;
    }
    on_change_();
  });
}

void WorkerPool::NoteStart(Worker& worker, const absl::StatusOr<WorkerLimits>& limits) {
  if (!limits.ok()) {
    worker.state = WorkerState::kFailing;
    if (!started_) started_ = limits;
    return;
  }
  if (worker.limits) spdlog::info("worker {} is up again", worker.index);
  worker.state = WorkerState::kUp;
  worker.stalled = false;
  worker.silence = {};
  worker.limits = *limits;
  worker.last_report = Clock::now();
  metrics_.SetPoolSize(worker.index, limits->num_pages);
  if (started_) return;
  WorkerLimits shortest = *limits;
  for (const auto& other : workers_) {
    if (!other->limits) return;
    if (other->limits->max_model_len < shortest.max_model_len) shortest = *other->limits;
  }
  started_ = shortest;
}

void WorkerPool::Exchange(Worker& worker, WorkerProcess& process) {
  std::thread writer([&] { Write(worker, process); });
  while (true) {
    const absl::StatusOr<wire::FromWorker> message = process.channel().Receive();
    const auto* report = message.ok() ? std::get_if<wire::StepReport>(&*message) : nullptr;
    if (report == nullptr) break;
    Deliver(worker, *report);
  }
  {
    const std::lock_guard lock(mutex_);
    worker.state = WorkerState::kStarting;
  }
  process.channel().Shutdown();
  worker.has_outgoing.notify_one();
  writer.join();
}

void WorkerPool::Write(Worker& worker, WorkerProcess& process) {
  while (true) {
    std::unique_lock lock(mutex_);
    worker.has_outgoing.wait(lock, [&] { return worker.state != WorkerState::kUp || worker.requests.HasOutgoing(); });
    if (worker.state != WorkerState::kUp) return;
    Outbox outbox = worker.requests.TakeOutgoing();
    lock.unlock();

    wire::Commands commands{.cancel = std::move(outbox.cancel)};
    for (const auto& request : outbox.add) commands.add.push_back(*request);
    if (!process.channel().Send(std::move(commands)).ok()) {
      process.channel().Shutdown();  // the reader takes it from here
      return;
    }
  }
}

void WorkerPool::Deliver(Worker& worker, const wire::StepReport& report) {
  const Clock::time_point now = Clock::now();
  std::vector<std::optional<PooledRequest>> requests;
  requests.reserve(report.updates.size());

  std::unique_lock lock(mutex_);
  for (const RequestUpdate& update : report.updates) requests.push_back(worker.requests.Apply(update));
  metrics_.CountPreemptions(worker.index, report.load.preemptions - worker.load.preemptions);
  worker.load = report.load;
  worker.silence = {};
  const Clock::time_point last_report = std::exchange(worker.last_report, now);
  PublishLoad(worker);
  lock.unlock();

  for (size_t i = 0; i < requests.size(); ++i) {
    const std::optional<PooledRequest>& request = requests[i];
    if (!request) continue;
    request->sink->OnUpdate(report.updates[i], {worker.index, std::max(last_report, request->submitted), now});
  }
}

void WorkerPool::Evacuate(Worker& worker) {
  std::vector<std::pair<PooledRequest, absl::Status>> ended;
  {
    const std::lock_guard lock(mutex_);
    worker.process = nullptr;
    worker.load = {};
    worker.prefixes = {};
    for (PooledRequest& request : worker.requests.TakeAll()) {
      absl::Status outcome;
      if (stopping_) {
        outcome = absl::UnavailableError("the server shut down before the request finished");
      } else if (!request.request || request.cancelled || request.times_sent >= kMaxTimesSent) {
        outcome = absl::UnavailableError(worker.stalled ? "the worker stalled, and is being restarted"
                                                        : "the worker died, and is being restarted");
      } else {
        outcome = Place(request, PrefixesOf(*request.request));
      }
      if (!outcome.ok()) ended.emplace_back(std::move(request), std::move(outcome));
    }
    PublishLoad(worker);
  }
  for (const auto& [request, error] : ended) EndRequest(request, worker.index, error);
}

void WorkerPool::WatchForStalls() {
  std::unique_lock lock(mutex_);
  while (!stop_signal_.wait_for(lock, kWatchInterval, [this] { return stopping_; })) {
    for (const auto& worker : workers_) {
      const bool up = worker->state == WorkerState::kUp;
      const bool owes_news = worker->process != nullptr && (up ? worker->requests.size() > 0 : started_.has_value());
      worker->silence = owes_news ? worker->silence + kWatchInterval : std::chrono::milliseconds::zero();
      const auto limit = up ? options_.stall_timeout : std::max(options_.stall_timeout, kLongestSilentLoad);
      if (worker->silence <= limit) continue;
      spdlog::error("killing worker {}: it has made no progress for {} s (--worker-stall-timeout)", worker->index,
                    limit.count());
      worker->stalled = true;
      worker->silence = {};
      worker->process->Kill();
    }
  }
}

}  // namespace sfi
