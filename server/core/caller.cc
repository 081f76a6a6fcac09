#include "server/core/caller.h"

#include "absl/strings/str_cat.h"
#include "server/dispatch/admission.h"
#include "server/metrics/metrics.h"

namespace sfi {

absl::Status Caller::Charge(int64_t bytes) {
  if (!claim_.GrowTo(bytes)) {
    metrics_.CountRefusal(Refusal::kQueueFull);
    return QueueFull(absl::StrCat("its requests add up to ", kMaxHeldRequestBytes >> 30U, " GiB"));
  }
  bytes_ = bytes;
  return absl::OkStatus();
}

}  // namespace sfi
