#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"

namespace sfi {

// Bounds the requests that the server holds at once. Any thread may call it. It must outlive its tickets.
class Admission {
  struct Release {
    void operator()(Admission* admission) const { --admission->admitted_; }
  };

 public:
  using Ticket = std::unique_ptr<Admission, Release>;  // holds one place

  // Starts admitting: as many as the workers can run at once, and `queue_depth` more.
  void Open(int64_t running, int64_t queue_depth);
  // Stops admitting, for good. Once `admitted` has been seen at zero after this, no ticket exists.
  void Close() { closed_ = true; }

  // UNAVAILABLE unless open, and RESOURCE_EXHAUSTED when full.
  absl::StatusOr<Ticket> Admit();
  // Why nothing can be admitted however empty the server is, or OK.
  absl::Status CheckOpen() const;
  int64_t admitted() const { return admitted_; }

 private:
  int64_t running_ = 0;  // these two are published by `opened_`
  int64_t queue_depth_ = 0;
  std::atomic<bool> opened_ = false;
  std::atomic<bool> closed_ = false;
  std::atomic<int64_t> admitted_ = 0;
};

// Whether `status` is Admit's refusal for want of a place, which a retry may cure, and not some other limit.
bool IsQueueFull(const absl::Status& status);

}  // namespace sfi
