#include "worker/engine/engine.h"

#include <chrono>
#include <utility>

#include "common/check.h"

namespace sfi {
namespace {

int64_t NowNs() { return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count(); }

}  // namespace

Engine::Engine(const WorkerOptions& options, Executor& executor, Mailbox<wire::Commands>& inbox,
               Mailbox<wire::FromWorker>& outbox)
    : executor_(executor),
      inbox_(inbox),
      outbox_(outbox),
      scheduler_({.limits = executor.limits(),
                  .max_packed_pages = options.max_packed_pages,
                  .prefix_caching = options.prefix_caching}) {}

void Engine::Run() {
  while (ApplyCommands()) {
    SubmitSteps();
    if (in_flight_.empty()) {
      SFI_CHECK(scheduler_.idle());
    } else {
      FinishOldestStep();
    }
  }
  for (; !in_flight_.empty(); in_flight_.pop_front()) executor_.Collect();
}

// False once the inbox is closed.
bool Engine::ApplyCommands() {
  auto batches = inbox_.Take(/*wait=*/scheduler_.idle());
  if (!batches) return false;
  for (wire::Commands& commands : *batches) {
    for (TokenRequest& request : commands.add) scheduler_.Add(std::move(request));
    for (const RequestId id : commands.cancel) scheduler_.Cancel(id);
    commands_unreported_ = true;
  }
  return true;
}

void Engine::SubmitSteps() {
  while (std::ssize(in_flight_) < executor_.preferred_steps_in_flight()) {
    const StepPlan* plan = scheduler_.Plan();
    // Before the step, which may be long: the server times the queue by these reports.
    ReportChanges();
    if (plan == nullptr) return;
    StepSize size{.decode_rows = static_cast<int32_t>(plan->decode_slots.size())};
    for (const PrefillChunk& chunk : plan->prefills) size.prefill_tokens += chunk.end - chunk.begin;
    in_flight_.push_back(size);
    executor_.Submit(*plan);
  }
}

void Engine::FinishOldestStep() {
  StepResult result = executor_.Collect();
  const int64_t finished_at_ns = NowNs();
  scheduler_.Commit(std::move(result));
  outbox_.Post(wire::StepReport{.updates = scheduler_.TakeUpdates(),
                                .load = scheduler_.load(),
                                .prefill_tokens = in_flight_.front().prefill_tokens,
                                .decode_rows = in_flight_.front().decode_rows,
                                .finished_at_ns = finished_at_ns});
  in_flight_.pop_front();
}

void Engine::ReportChanges() {
  std::vector<RequestUpdate> updates = scheduler_.TakeUpdates();
  if (!std::exchange(commands_unreported_, false) && updates.empty()) return;
  outbox_.Post(wire::StepReport{.updates = std::move(updates), .load = scheduler_.load(), .finished_at_ns = NowNs()});
}

}  // namespace sfi
