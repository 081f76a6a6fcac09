#include "server/grpc/calls.h"

#include <string>
#include <utility>

#include "server/text/utf8.h"

namespace sfi {

grpc::Status ToGrpc(const absl::Status& status) {
  // A template's error can quote the request, and clients drop a status whose escaped message passes 8 KB.
  constexpr size_t kMaxMessageBytes = 2000;
  return {static_cast<grpc::StatusCode>(status.code()),
          ReplaceInvalidUtf8(std::string{status.message().substr(0, kMaxMessageBytes)})};
}

absl::Status Authorize(Frontend& frontend, const grpc::CallbackServerContext& context) {
  const auto entry = context.client_metadata().find("authorization");
  if (entry == context.client_metadata().end()) return frontend.Authorize("");
  return frontend.Authorize({entry->second.data(), entry->second.size()});
}

grpc::ServerUnaryReactor* Finished(grpc::CallbackServerContext& context, const absl::Status& status) {
  grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

grpc::ServerUnaryReactor* AnswerAtOnce(Frontend& frontend, grpc::CallbackServerContext& context,
                                       const ModelAnswer& answer) {
  if (const absl::Status authorized = Authorize(frontend, context); !authorized.ok())
    return Finished(context, authorized);
  const absl::StatusOr<const ServedModel*> model = frontend.model();
  return Finished(context, model.ok() ? answer(**model) : model.status());
}

grpc::ServerUnaryReactor* AnswerOnTextThread(Frontend& frontend, grpc::CallbackServerContext& context,
                                             ModelAnswer answer) {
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

}  // namespace sfi
