#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include "common/status_macros.h"
#include "server/core/frontend.h"
#include "server/grpc/calls.h"
#include "server/grpc/write_watch.h"

namespace sfi {

// Puts a generation's output into one protocol's messages. One thread at a time calls it.
template <typename Response>
class ResponseWriter {
 public:
  virtual ~ResponseWriter() = default;
  virtual void Opened(const Caller& /*caller*/, const std::shared_ptr<GenerationStream>& /*stream*/) {}
  virtual void Add(OutputDelta delta, std::deque<Response>& out) = 0;
  // Gives the call's status.
  virtual absl::Status End(const absl::Status& ending, std::deque<Response>& /*out*/) { return ending; }
};

// Copies a GenerationStream to the client, one write at a time. Output that comes during a write goes into the next.
template <typename Response>
class StreamCall final : public grpc::ServerWriteReactor<Response> {
 public:
  // `build` may refer to `request`, which gRPC keeps until the call has finished.
  static StreamCall* Begin(Frontend& frontend, WriteWatch& watch, grpc::CallbackServerContext& context,
                           const google::protobuf::Message& request, RequestBuilder build,
                           std::unique_ptr<ResponseWriter<Response>> writer) {
    const auto call = std::make_shared<StreamCall>();
    call->self_ = call;
    call->watch_ = &watch;
    call->core_call_ = context.c_call();
    call->writer_ = std::move(writer);
    if (const absl::Status opened = call->Open(frontend, context, request, std::move(build)); !opened.ok()) {
      call->Finish(ToGrpc(opened));
    } else {
      call->Resume();
    }
    return call.get();
  }

  void OnWriteDone(bool ok) override {
    watch_->Forget(core_call_);
    if (!ok) OnCancel();
    Resume();
  }
  // A deadline that passes, and a connection that breaks, arrive here too.
  void OnCancel() override {
    if (stream_) stream_->Cancel();
  }
  void OnDone() override {
    watch_->Forget(core_call_);
    const std::shared_ptr<StreamCall> last_owner = std::move(self_);
    // Now, since a late notification can keep this object beyond the server's shutdown.
    writer_.reset();
    stream_.reset();
  }

 private:
  absl::Status Open(Frontend& frontend, grpc::CallbackServerContext& context, const google::protobuf::Message& request,
                    RequestBuilder&& build) {
    SFI_ASSIGN_OR_RETURN(const std::shared_ptr<Caller> caller, Authorize(frontend, context, request));
    const auto on_output = [weak = std::weak_ptr(self_)] {
      if (const auto call = weak.lock()) call->Pump(std::unique_lock(call->mutex_));
    };
    SFI_ASSIGN_OR_RETURN(stream_, frontend.Generate(caller, std::move(build), on_output));
    context.AddInitialMetadata("x-request-id", stream_->id());
    writer_->Opened(*caller, stream_);
    return absl::OkStatus();
  }

  void Resume() {
    std::unique_lock lock(mutex_);
    busy_ = false;
    Pump(std::move(lock));
  }

  void Pump(std::unique_lock<std::mutex> lock) {
    if (busy_) return;
    while (unsent_.empty() && !status_) {
      GenerationStream::Output output = stream_->Take();
      if (output.delta.empty() && !output.ending) return;
      if (!output.delta.empty()) writer_->Add(std::move(output.delta), unsent_);
      if (output.ending) status_ = ToGrpc(writer_->End(*output.ending, unsent_));
    }
    busy_ = true;
    lock.unlock();

    watch_->Writing(core_call_);
    if (unsent_.empty()) return this->Finish(status_.value_or(grpc::Status::OK));
    response_ = std::move(unsent_.front());
    unsent_.pop_front();
    if (unsent_.empty() && status_ && status_->ok()) return this->StartWriteAndFinish(&response_, {}, *status_);
    this->StartWrite(&response_);
  }

  std::shared_ptr<StreamCall> self_;  // gRPC's reference, until OnDone
  WriteWatch* watch_ = nullptr;
  grpc_call* core_call_ = nullptr;
  std::shared_ptr<GenerationStream> stream_;
  std::unique_ptr<ResponseWriter<Response>> writer_;
  std::mutex mutex_;
  bool busy_ = true;  // opening, writing or finished; whoever sets it owns the rest
  std::deque<Response> unsent_;
  std::optional<grpc::Status> status_;
  Response response_;
};

}  // namespace sfi
