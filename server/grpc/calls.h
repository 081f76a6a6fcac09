#pragma once

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <optional>

#include "server/core/frontend.h"

// What the gRPC services share.
namespace sfi {

using ModelAnswer = std::function<absl::Status(const ServedModel&)>;

template <typename T>
std::optional<T> IfSet(bool is_set, T value) {
  return is_set ? std::optional(value) : std::nullopt;
}

grpc::Status ToGrpc(const absl::Status& status);
absl::Status Authorize(Frontend& frontend, const grpc::CallbackServerContext& context);

grpc::ServerUnaryReactor* Finished(grpc::CallbackServerContext& context, const absl::Status& status);
// Both check the API key, and that the server is open.
grpc::ServerUnaryReactor* AnswerAtOnce(Frontend& frontend, grpc::CallbackServerContext& context,
                                       const ModelAnswer& answer);
grpc::ServerUnaryReactor* AnswerOnTextThread(Frontend& frontend, grpc::CallbackServerContext& context,
                                             ModelAnswer answer);

}  // namespace sfi
