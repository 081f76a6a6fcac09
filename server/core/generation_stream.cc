#include "server/core/generation_stream.h"

#include <spdlog/spdlog.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "server/core/validation.h"

namespace sfi {
namespace {

absl::StatusOr<ValidRequest> BuildAndValidate(const RequestBuilder& build, const ServedModel& model) {
  SFI_ASSIGN_OR_RETURN(const GenerationRequest request, build());
  return Validate(request, model);
}

}  // namespace

GenerationStream::GenerationStream(const Context& context, RequestId id, Admission::Ticket ticket,
                                   std::function<void()> on_output)
    : ticket_(std::move(ticket)), context_(context), id_(id), on_output_(std::move(on_output)) {}

void GenerationStream::Start(const RequestBuilder& build) {
  std::unique_lock lock(mutex_);
  if (!ending_) {
    lock.unlock();
    const absl::Status submitted = Submit(build);
    lock.lock();
    if (!submitted.ok() && !ending_) ending_ = submitted;
  }
  started_ = true;
  Notify();
  const bool ended = ending_.has_value();
  lock.unlock();
  if (ended) context_.pool->Cancel(id_);  // a Cancel before the submission found nothing in the pool
}

absl::Status GenerationStream::Submit(const RequestBuilder& build) {
  absl::StatusOr<ValidRequest> valid = BuildAndValidate(build, *context_.model);
  if (!valid.ok()) {
    context_.metrics->CountRefusal(Refusal::kInvalid);
    return valid.status();
  }
  {
    const std::lock_guard lock(mutex_);
    metrics_ =
        std::make_unique<RequestMetrics>(*context_.metrics, valid->policy_index, valid->output.prompt_tokens, arrival_);
    output_ = std::make_unique<OutputBuilder>(std::move(valid->output));
  }
  valid->work.id = id_;
  absl::Status submitted = context_.pool->Submit(std::move(valid->work), shared_from_this());
  if (!submitted.ok()) context_.metrics->CountRefusal(Refusal::kUnavailable);
  return submitted;
}

void GenerationStream::OnUpdate(const RequestUpdate& update, const UpdateOrigin& origin) {
  std::unique_lock lock(mutex_);
  const bool was_open = !ending_;
  if (was_open) Absorb(update, origin);
  // Recorded under the lock, so that a client who has seen the end finds it in the metrics.
  if (const std::optional<FinishReason>& completed = output_->completed()) {
    metrics_->Finished(origin.worker, *completed, origin.received);
  } else if (update.finish) {
    const bool failed = was_open && update.finish == FinishReason::kError;
    metrics_->Finished(origin.worker, failed ? FinishReason::kError : FinishReason::kCancelled, origin.received);
  }
  const bool ended_before_worker = was_open && ending_ && !update.finish;
  lock.unlock();
  if (ended_before_worker) context_.pool->Cancel(id_);
}

void GenerationStream::Absorb(const RequestUpdate& update, const UpdateOrigin& origin) {
  if (update.cached_tokens) metrics_->Scheduled(*update.cached_tokens, origin.step_began);
  metrics_->Generated(origin.worker, output_->Add(update), origin.received);
  if (output_->completed()) {
    ending_ = absl::OkStatus();
  } else if (update.finish) {
    ending_ = update.error.ok() ? absl::InternalError("the worker dropped the request") : update.error;
    spdlog::warn("request {} failed: {}", id_, std::string{ending_->message()});
  } else if (output_->untaken_bytes() > kMaxUnreadBytes) {
    ending_ = absl::ResourceExhaustedError(
        absl::StrCat("the client reads too slowly: more than ", kMaxUnreadBytes >> 20U, " MiB of output was waiting"));
  }
  if (ending_ || !update.tokens.empty()) Notify();
}

void GenerationStream::Cancel() {
  {
    const std::lock_guard lock(mutex_);
    if (ending_) return;
    ending_ = absl::CancelledError("the request was cancelled");
    Notify();
  }
  context_.pool->Cancel(id_);
}

GenerationStream::Output GenerationStream::Take() {
  const std::lock_guard lock(mutex_);
  notified_ = false;
  if (!started_) return {};
  return {.delta = output_ ? output_->Take() : OutputDelta{}, .ending = ending_};
}

void GenerationStream::Notify() {
  // Adapters write to sockets when notified. On a thread of their own they can fall behind, and then send more at a
  // time, without holding up the reader and through it the worker.
  if (started_ && !std::exchange(notified_, true)) context_.notifier->Post(on_output_);
}

}  // namespace sfi
