#pragma once

#include <cstdint>
#include <deque>

#include "common/worker_options.h"
#include "wire/messages.h"
#include "worker/engine/mailbox.h"
#include "worker/sched/scheduler.h"
#include "worker/step/executor.h"

namespace sfi {

// The worker's loop: take commands, plan, submit, collect, commit, report. The thread that calls Run owns all
// scheduling state, and meets other threads only at the two mailboxes. The executor and mailboxes outlive the engine.
class Engine {
 public:
  Engine(const WorkerOptions& options, Executor& executor, Mailbox<wire::Commands>& inbox,
         Mailbox<wire::FromWorker>& outbox);

  // Sleeps while there is no request. Returns once the inbox is closed, with no step left on the device.
  void Run();

 private:
  struct StepSize {
    int32_t prefill_tokens = 0;
    int32_t decode_rows = 0;
  };

  bool ApplyCommands();
  void SubmitSteps();
  void FinishOldestStep();
  void ReportChanges();

  Executor& executor_;
  Mailbox<wire::Commands>& inbox_;
  Mailbox<wire::FromWorker>& outbox_;
  Scheduler scheduler_;
  std::deque<StepSize> in_flight_;
  bool commands_unreported_ = false;
};

}  // namespace sfi
