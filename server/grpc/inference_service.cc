#include "server/grpc/inference_service.h"

#include <functional>
#include <memory>
#include <mutex>
#include <utility>

#include "common/status_macros.h"
#include "server/grpc/conversions.h"

namespace sfi {
namespace {

absl::Status Authorize(Frontend& frontend, const grpc::CallbackServerContext& context) {
  const auto entry = context.client_metadata().find("authorization");
  if (entry == context.client_metadata().end()) return frontend.Authorize("");
  return frontend.Authorize({entry->second.data(), entry->second.size()});
}

// Copies a GenerationStream to the client, one write at a time. Output that comes during a write goes into the next.
class GenerateCall final : public grpc::ServerWriteReactor<v1::GenerateResponse> {
 public:
  static GenerateCall* Begin(Frontend& frontend, const grpc::CallbackServerContext& context,
                             const v1::GenerateRequest& request) {
    const auto call = std::make_shared<GenerateCall>();
    call->self_ = call;
    if (const absl::Status opened = call->Open(frontend, context, request); !opened.ok()) {
      call->Finish(ToGrpc(opened));
    } else {
      call->Resume();
    }
    return call.get();
  }

  void OnWriteDone(bool ok) override {
    if (!ok) OnCancel();
    Resume();
  }
  // A deadline that passes, and a connection that breaks, arrive here too.
  void OnCancel() override {
    if (stream_) stream_->Cancel();
  }
  void OnDone() override {
    const std::shared_ptr<GenerateCall> last_owner = std::move(self_);
    stream_.reset();  // now, since a late notification can keep this object beyond the server's shutdown
  }

 private:
  absl::Status Open(Frontend& frontend, const grpc::CallbackServerContext& context,
                    const v1::GenerateRequest& request) {
    SFI_RETURN_IF_ERROR(Authorize(frontend, context));
    const auto on_output = [weak = std::weak_ptr(self_)] {
      if (const auto call = weak.lock()) call->Pump(std::unique_lock(call->mutex_));
    };
    // gRPC keeps `request` until the call has finished.
    SFI_ASSIGN_OR_RETURN(stream_, frontend.Generate([&request] { return FromProto(request); }, on_output));
    return absl::OkStatus();
  }

  void Resume() {
    std::unique_lock lock(mutex_);
    busy_ = false;
    Pump(std::move(lock));
  }

  void Pump(std::unique_lock<std::mutex> lock) {
    if (busy_) return;
    GenerationStream::Output output = stream_->Take();
    if (output.delta.empty() && !output.ending) return;
    busy_ = true;
    lock.unlock();

    if (output.delta.empty()) return Finish(ToGrpc(*output.ending));
    response_ = ToProto(std::move(output.delta));
    if (output.ending && output.ending->ok()) return StartWriteAndFinish(&response_, {}, grpc::Status::OK);
    StartWrite(&response_);  // an error is taken again after this write
  }

  std::shared_ptr<GenerateCall> self_;  // gRPC's reference, until OnDone
  std::shared_ptr<GenerationStream> stream_;
  std::mutex mutex_;
  bool busy_ = true;  // opening, writing or finished; whoever sets it owns `response_`
  v1::GenerateResponse response_;
};

grpc::ServerUnaryReactor* AnswerOnTextThread(Frontend& frontend, grpc::CallbackServerContext& context,
                                             std::function<absl::Status(const ServedModel&)> answer) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  absl::Status admitted = Authorize(frontend, context);
  if (admitted.ok()) {
    admitted = frontend.RunTextJob([reactor, &context, answer = std::move(answer)](const ServedModel& model) {
      reactor->Finish(context.IsCancelled() ? grpc::Status::CANCELLED : ToGrpc(answer(model)));
    });
  }
  if (!admitted.ok()) reactor->Finish(ToGrpc(admitted));
  return reactor;
}

}  // namespace

grpc::ServerWriteReactor<v1::GenerateResponse>* InferenceService::Generate(grpc::CallbackServerContext* context,
                                                                           const v1::GenerateRequest* request) {
  return GenerateCall::Begin(frontend_, *context, *request);
}

grpc::ServerUnaryReactor* InferenceService::Tokenize(grpc::CallbackServerContext* context,
                                                     const v1::TokenizeRequest* request,
                                                     v1::TokenizeResponse* response) {
  return AnswerOnTextThread(frontend_, *context, [request, response](const ServedModel& model) {
    SFI_RETURN_IF_ERROR(model.CheckName(request->model()));
    SFI_ASSIGN_OR_RETURN(const Prompt prompt, FromProto(*request));
    SFI_ASSIGN_OR_RETURN(const std::vector<int32_t> tokens, model.Encode(prompt));
    response->mutable_token_ids()->Add(tokens.begin(), tokens.end());
    return absl::OkStatus();
  });
}

grpc::ServerUnaryReactor* InferenceService::Detokenize(grpc::CallbackServerContext* context,
                                                       const v1::DetokenizeRequest* request,
                                                       v1::DetokenizeResponse* response) {
  return AnswerOnTextThread(frontend_, *context, [request, response](const ServedModel& model) {
    SFI_RETURN_IF_ERROR(model.CheckName(request->model()));
    const std::span tokens(request->token_ids().data(), static_cast<size_t>(request->token_ids_size()));
    SFI_ASSIGN_OR_RETURN(*response->mutable_text(), model.Decode(tokens, request->skip_special_tokens()));
    return absl::OkStatus();
  });
}

grpc::ServerUnaryReactor* InferenceService::GetModelInfo(grpc::CallbackServerContext* context,
                                                         const v1::GetModelInfoRequest* /*request*/,
                                                         v1::GetModelInfoResponse* response) {
  const auto answer = [&] {
    SFI_RETURN_IF_ERROR(Authorize(frontend_, *context));
    SFI_ASSIGN_OR_RETURN(const ServedModel* model, frontend_.model());
    *response = ToProto(*model);
    return absl::OkStatus();
  };
  grpc::ServerUnaryReactor* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(answer()));
  return reactor;
}

}  // namespace sfi
