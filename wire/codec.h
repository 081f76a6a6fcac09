#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "wire/messages.h"

// Messages to and from the bytes of proto/sfi/worker/v1/worker.proto.
namespace sfi::wire {

// An enum's number on the wire is its C++ value plus this, because Protobuf keeps zero for "unspecified".
inline constexpr int kEnumOffset = 1;

// Appends to `bytes`. False if the message is too large for Protobuf.
bool Encode(const ToWorker& message, std::string& bytes);
bool Encode(const FromWorker& message, std::string& bytes);

// For ToWorker and FromWorker. DATA_LOSS if the bytes are no such message.
template <typename Message>
absl::StatusOr<Message> Decode(const std::string& bytes);
template <>
absl::StatusOr<ToWorker> Decode(const std::string& bytes);
template <>
absl::StatusOr<FromWorker> Decode(const std::string& bytes);

}  // namespace sfi::wire
