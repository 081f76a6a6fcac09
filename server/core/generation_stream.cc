#include "server/core/generation_stream.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "base/check.h"
#include "base/status_macros.h"
#include "common/choice_id.h"
#include "server/core/validation.h"

namespace sfi {
namespace {

absl::StatusOr<std::vector<ValidRequest>> BuildAndValidate(const RequestBuilder& build, const ServedModel& model,
                                                           const std::string& cache_scope) {
  SFI_ASSIGN_OR_RETURN(GenerationRequest request, build());
  request.cache_scope = cache_scope;
  return ValidateChoices(std::move(request), model);
}

// With its matcher's table, and halved, since only the server holds it.
constexpr size_t kBytesOfAStopByte = 5;

// The server and the worker each hold a copy of every choice.
int64_t HeldBytes(const std::vector<ValidRequest>& choices) {
  size_t bytes = 0;
  for (const ValidRequest& choice : choices) {
    const TokenRequest& work = choice.work;
    bytes += sizeof(int32_t) * (work.prompt.size() + work.forced_tokens.size()) + work.grammar.structural_tag.size();
    for (const std::string& stop : choice.output.stop_strings) bytes += kBytesOfAStopByte * stop.size();
  }
  return 2 * static_cast<int64_t>(bytes);
}

}  // namespace

GenerationStream::GenerationStream(std::string id, Context context, Admission::Ticket ticket,
                                   std::function<void()> on_output)
    : id_(std::move(id)), context_(std::move(context)), on_output_(std::move(on_output)) {
  tickets_.push_back(std::move(ticket));
}

void GenerationStream::Start(const RequestBuilder& build) {
  std::unique_lock lock(mutex_);
  if (!ending_) {
    lock.unlock();
    const absl::Status submitted = Submit(build);
    lock.lock();
    if (!submitted.ok() && !ending_) End(submitted);
  }
  started_ = true;
  Notify();
  const bool ended = ending_.has_value();
  lock.unlock();
  if (ended) CancelWork();  // a Cancel before the submission found nothing in the pool
}

absl::Status GenerationStream::Submit(const RequestBuilder& build) {
  absl::StatusOr<std::vector<ValidRequest>> valid = BuildAndValidate(build, *context_.model, context_.cache_scope);
  if (!valid.ok()) {
    context_.metrics->CountRefusal(Refusal::kInvalid);
    return valid.status();
  }
  SFI_RETURN_IF_ERROR(ChargeForChoices(HeldBytes(*valid)));
  while (tickets_.size() < valid->size()) {
    SFI_ASSIGN_OR_RETURN(Admission::Ticket ticket, context_.admit());
    tickets_.push_back(std::move(ticket));
  }
  {
    const std::lock_guard lock(mutex_);
    SFI_CHECK(std::ssize(*valid) <= kMaxChoiceIds);
    number_ = (*context_.next_id)++;
    for (ValidRequest& choice : *valid) {
      choice.work.id = ChoiceId(number_, choices_.size());
      choice.work.client = context_.caller->client();
      const RequestMetrics metrics(*context_.metrics, choice.policy_index, choice.output.prompt_tokens, arrival_);
      choices_.push_back({OutputBuilder(std::move(choice.output)), metrics});
    }
  }
  for (ValidRequest& choice : *valid) {
    if (absl::Status submitted = context_.pool->Submit(std::move(choice.work), shared_from_this()); !submitted.ok()) {
      context_.metrics->CountRefusal(Refusal::kUnavailable);
      return submitted;
    }
  }
  return absl::OkStatus();
}

// The choices take the place of the request as it came, for which the caller has been charged.
absl::Status GenerationStream::ChargeForChoices(int64_t bytes) {
  if (bytes > kMaxHeldRequestBytes) {
    context_.metrics->CountRefusal(Refusal::kInvalid);
    return absl::InvalidArgumentError(
        absl::StrCat("the prompts, grammars and stop strings of all its choices take over ",
                     kMaxHeldRequestBytes >> 30U, " GiB: lower n"));
  }
  SFI_ASSIGN_OR_RETURN(FairShare::Claim claim, context_.caller->Reserve(bytes - context_.caller->bytes()));
  choices_memory_.emplace(std::move(claim));
  return absl::OkStatus();
}

void GenerationStream::OnUpdate(const RequestUpdate& update, const UpdateOrigin& origin) {
  std::unique_lock lock(mutex_);
  Choice& choice = choices_[ChoiceOf(update.id)];
  const bool was_open = !ending_ && !choice.output.completed();
  if (was_open) Absorb(choice, update, origin);
  // Recorded under the lock, so that a client who has seen the end finds it in the metrics.
  const std::optional<FinishReason> completed = choice.output.completed();
  if (completed) {
    choice.metrics.Finished(origin.worker, *completed, origin.received);
  } else if (update.finish) {
    const bool failed = (was_open && update.finish == FinishReason::kError) || !choice.output.failure().ok();
    choice.metrics.Finished(origin.worker, failed ? FinishReason::kError : FinishReason::kCancelled, origin.received);
  }
  const bool stream_failed = ending_ && !ending_->ok();
  lock.unlock();
  if (!was_open) return;
  if (stream_failed) {
    CancelWork();
  } else if (completed && !update.finish) {
    context_.pool->Cancel(update.id);
  }
}

void GenerationStream::Absorb(Choice& choice, const RequestUpdate& update, const UpdateOrigin& origin) {
  if (update.cached_tokens)
    choice.metrics.Scheduled(*update.cached_tokens, update.host_cached_tokens, origin.step_began);
  const size_t untaken_before = choice.output.untaken_bytes();
  choice.metrics.Generated(origin.worker, choice.output.Add(update), origin.received);
  untaken_bytes_ += choice.output.untaken_bytes() - untaken_before;
  if (!choice.output.failure().ok()) {
    End(choice.output.failure());
  } else if (choice.output.completed()) {
    if (++completed_ == choices_.size()) End(absl::OkStatus());
  } else if (update.finish) {
    const absl::Status error = update.error.ok() ? absl::InternalError("the worker dropped the request") : update.error;
    // The refusal of a grammar may quote it.
    if (!absl::IsInvalidArgument(error)) spdlog::warn("request {}: failed: {}", id_, std::string{error.message()});
    End(error);
  } else if (untaken_bytes_ > kMaxUnreadBytes) {
    End(absl::ResourceExhaustedError(
        absl::StrCat("the client reads too slowly: more than ", kMaxUnreadBytes >> 20U, " MiB of output was waiting")));
  }
  if (ending_ || choice.output.has_untaken()) Notify();
}

bool GenerationStream::IsRunning() {
  const std::lock_guard lock(mutex_);
  return started_ && !ending_;
}

void GenerationStream::Cancel() {
  {
    const std::lock_guard lock(mutex_);
    if (ending_) return;
    End(absl::CancelledError("the request was cancelled"));
    Notify();
  }
  CancelWork();
}

void GenerationStream::CancelWork() {
  std::unique_lock lock(mutex_);
  const uint64_t number = number_;
  const size_t choices = choices_.size();
  lock.unlock();
  for (size_t choice = 0; choice < choices; ++choice) context_.pool->Cancel(ChoiceId(number, choice));
}

GenerationStream::Output GenerationStream::Take() {
  const std::lock_guard lock(mutex_);
  notified_ = false;
  if (!started_) return {};
  Output output;
  for (size_t tried = 0; tried < choices_.size() && output.delta.empty(); ++tried) {
    const size_t index = next_turn_++ % choices_.size();
    untaken_bytes_ -= choices_[index].output.untaken_bytes();
    output.delta = choices_[index].output.Take();
    output.delta.choice = static_cast<int32_t>(index);
  }
  if (ending_ && std::ranges::none_of(choices_, [](const Choice& choice) { return choice.output.has_untaken(); })) {
    output.ending = ending_;
  }
  return output;
}

void GenerationStream::End(absl::Status ending) {
  // Only the code, since a message may quote the request.
  spdlog::debug("request {}: ended with {}", id_, absl::StatusCodeToString(ending.code()));
  ending_ = std::move(ending);
}

void GenerationStream::Notify() {
  // Adapters write to sockets when notified. On a thread of their own they can fall behind, and then send more at a
  // time, without holding up the reader and through it the worker.
  if (started_ && !std::exchange(notified_, true)) context_.notifier->Post(on_output_);
}

}  // namespace sfi
