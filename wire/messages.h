#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "common/generation.h"
#include "common/worker_options.h"

// The stream between the server and one worker. The server sends WorkerOptions, and the worker answers with any number
// of LoadProgress, then WorkerLimits or StartFailure. From then on Commands go down and StepReports come up. Either
// side ends the stream by closing it, and the worker then exits.
namespace sfi::wire {

struct Commands {
  std::vector<TokenRequest> add;
  std::vector<RequestId> cancel;  // applied after `add`; ids that have already finished are ignored

  bool operator==(const Commands&) const = default;
};

struct LoadProgress {
  int64_t loaded_bytes = 0;
  int64_t total_bytes = 0;

  bool operator==(const LoadProgress&) const = default;
};

struct StartFailure {
  absl::Status status;

  bool operator==(const StartFailure&) const = default;
};

// One for each step, also if it produced no token, and one whenever commands change something between steps.
struct StepReport {
  std::vector<RequestUpdate> updates;
  WorkerLoad load;
  int32_t prefill_tokens = 0;
  int32_t decode_rows = 0;
  int64_t finished_at_ns = 0;  // the worker's steady clock, when the step's results arrived

  bool operator==(const StepReport&) const = default;
};

using ToWorker = std::variant<WorkerOptions, Commands>;
using FromWorker = std::variant<LoadProgress, WorkerLimits, StartFailure, StepReport>;

// The worker inherits its end of a socket pair as this descriptor, so it listens on nothing.
inline constexpr int kWorkerDescriptor = 3;

}  // namespace sfi::wire
