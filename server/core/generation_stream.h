#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>

#include "absl/status/statusor.h"
#include "server/core/output.h"
#include "server/core/request.h"
#include "server/core/served_model.h"
#include "server/core/task_queue.h"
#include "server/dispatch/admission.h"
#include "server/metrics/metrics.h"
#include "server/pool/worker_pool.h"

namespace sfi {

// Output that a client has not read. What is taken at once also stays under gRPC clients' default limit of 4 MB.
inline constexpr size_t kMaxUnreadBytes = size_t{2} << 20U;

// Makes a request from its wire form, which for a long chat is real work.
using RequestBuilder = std::function<absl::StatusOr<GenerationRequest>()>;

// One admitted request, from arrival to its one ending. Frontend makes it, and an adapter reads it from any thread.
// It holds its place in the admission until both the adapter and the worker have let go of it.
class GenerationStream final : public UpdateSink, public std::enable_shared_from_this<GenerationStream> {
 public:
  // What it works with, all of which outlives it.
  struct Context {
    const ServedModel* model;
    WorkerPool* pool;
    Metrics* metrics;
    TaskQueue* notifier;
  };

  struct Output {
    OutputDelta delta;
    std::optional<absl::Status> ending;  // nothing follows; OK exactly if `delta` has the completion
  };

  GenerationStream(const Context& context, RequestId id, Admission::Ticket ticket, std::function<void()> on_output);

  // Everything since the last call, which may be nothing. Once there is more, `on_output` is called.
  Output Take();
  // Stops the work, and ends the stream with CANCELLED unless it has ended.
  void Cancel();

  // Builds, validates and submits the request. The stream shows no ending before `build` has been run or skipped.
  void Start(const RequestBuilder& build);
  void OnUpdate(const RequestUpdate& update, const UpdateOrigin& origin) override;

 private:
  absl::Status Submit(const RequestBuilder& build);
  // These need `mutex_`.
  void Absorb(const RequestUpdate& update, const UpdateOrigin& origin);
  void Notify();

  const Admission::Ticket ticket_;
  const Context context_;
  const RequestId id_;
  const std::function<void()> on_output_;
  const std::chrono::steady_clock::time_point arrival_ = std::chrono::steady_clock::now();

  std::mutex mutex_;  // guards the rest; never held while calling the pool
  std::unique_ptr<OutputBuilder> output_;
  std::unique_ptr<RequestMetrics> metrics_;
  std::optional<absl::Status> ending_;  // the first cause wins
  bool started_ = false;
  bool notified_ = false;  // since the last Take
};

}  // namespace sfi
