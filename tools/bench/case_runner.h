#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "tools/bench/engine_session.h"
#include "tools/bench/report.h"

namespace sfi::bench {

// Measures cases, one after another, on one started worker with prefix caching.
//
// A case's prompts are first prefilled by themselves, which gives the prefill rate. Its decoding then starts from the
// prefix cache, so all rows begin within a step or two and at the stated context. Consecutive cases of one context
// reuse those prompts: cached KV is what a prefill would give again. Another context gets new prompts, since a prefix
// of the old ones would leave its own prefill rate unmeasured.
class CaseRunner {
 public:
  CaseRunner(EngineSession& session, const Workload& workload, const MemoryTraffic& traffic)
      : session_(session), workload_(workload), traffic_(traffic) {}

  // A case that does not fit comes back as skipped. After an error the runner cannot be used.
  absl::StatusOr<CaseResult> Run(const Case& size, const std::string& policy_name, const Policy& policy);

 private:
  // Rows [0, rows) of the text `text` have been prefilled, in `seconds` altogether.
  struct Prompts {
    int32_t context = 0;
    std::string method;  // see PrefillMethod
    uint64_t text = 0;
    int32_t rows = 0;
    int64_t tokens = 0;
    double seconds = 0;
  };
  // Sees a run after each report, and returns false to cancel it.
  using Watcher = std::function<bool(const RunRecorder&)>;

  absl::Status Prefill(const Case& size, const Policy& policy);
  absl::Status Measure(const std::string& name, const Policy& policy, CaseResult& result);
  absl::StatusOr<DecodeFigures> Decode(const Case& size, const std::string& name, const Workload& workload,
                                       const Policy& policy);
  absl::StatusOr<RunRecorder> Execute(std::vector<TokenRequest> requests, const Watcher& watch);

  EngineSession& session_;
  Workload workload_;
  MemoryTraffic traffic_;
  Prompts prompts_;
};

}  // namespace sfi::bench
