#pragma once

#include <grpcpp/impl/service_type.h>

#include <memory>

#include "server/core/frontend.h"
#include "server/grpc/write_watch.h"

namespace sfi {

inline constexpr const char* kVllmServiceName = "vllm.grpc.engine.VllmEngine";

// The protocol that the smg and llm-d gateways speak to vLLM.
std::unique_ptr<grpc::Service> MakeVllmService(Frontend& frontend, WriteWatch& watch);

}  // namespace sfi
