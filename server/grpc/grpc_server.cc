#include "server/grpc/grpc_server.h"

#include <grpc/grpc.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <spdlog/spdlog.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "common/check.h"
#include "common/status_macros.h"
#include "grpc/health/v1/health.pb.h"
#include "server/core/listener.h"
#include "server/grpc/inference_service.h"
#include "server/grpc/vllm_service.h"

namespace sfi {
namespace {

constexpr auto kLastWordsGrace = std::chrono::milliseconds(500);

// A call reaches a service only with its whole message, so until then only gRPC can bound it.
void BoundUnseenCalls(grpc::ServerBuilder& builder, const ServerOptions& options) {
  constexpr int64_t kAmpleBatch = 1024;
  constexpr int kMostReflectionThreads = 32;  // it is the one service that takes a thread for each call
  // More than the queue holds, so that a client with one connection gets refusals, and does not wait on its own side.
  const int64_t places =
      options.max_queued_requests + options.num_workers * std::max<int64_t>(options.worker.max_num_seqs, kAmpleBatch);
  builder.AddChannelArgument(GRPC_ARG_MAX_CONCURRENT_STREAMS,
                             static_cast<int>(std::min<int64_t>(2 * places, INT32_MAX)));
  builder.SetResourceQuota(
      grpc::ResourceQuota("sfi").Resize(kMaxHeldRequestBytes).SetMaxThreads(kMostReflectionThreads));
}

void Configure(grpc::ServerBuilder& builder, const PortRules& rules) {
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  // gRPC inflates a message whole before it checks that limit, and a megabyte can inflate to a gigabyte.
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_GZIP, false);
  builder.SetCompressionAlgorithmSupportStatus(GRPC_COMPRESS_DEFLATE, false);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);
  // Clients may ping every 10 s, with room for jitter, also while idle or waiting out a long prefill.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 5'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // These close a connection that says nothing at first, has no call, or has lost its peer.
  const auto idle_ms = static_cast<int>(std::min(rules.idle_timeout_s * 1000, 1e9));
  for (const char* timeout :
       {GRPC_ARG_SERVER_HANDSHAKE_TIMEOUT_MS, GRPC_ARG_MAX_CONNECTION_IDLE_MS, GRPC_ARG_KEEPALIVE_TIME_MS}) {
    builder.AddChannelArgument(timeout, idle_ms);
  }
  // Some clients answer pings only every few seconds while they are not reading.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, std::max(idle_ms, 20'000));
}

std::shared_ptr<grpc::ServerCredentials> Credentials(const PortRules& rules) {
  if (!rules.uses_tls()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({rules.tls_key, rules.tls_certificates});
  return grpc::SslServerCredentials(options);
}

}  // namespace

struct GrpcServer::Impl {
  explicit Impl(Frontend& frontend)
      : watch(std::chrono::duration<double>(frontend.options().ports.idle_timeout_s)),
        service(frontend, watch),
        vllm_service(MakeVllmService(frontend, watch)) {}

  WriteWatch watch;
  InferenceService service;
  std::unique_ptr<grpc::Service> vllm_service;
  std::unique_ptr<grpc::Server> server;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<Listener> listener;
  std::string address;
  std::optional<bool> serving;
};

absl::StatusOr<std::unique_ptr<GrpcServer>> GrpcServer::Start(const std::string& ip, int32_t port, Frontend& frontend) {
  // gRPC's own "errors" are about single connections, or repeat at length what is reported here.
  gpr_set_log_function([](gpr_log_func_args* entry) { spdlog::debug("gRPC: {}", entry->message); });
  grpc::EnableDefaultHealthCheckService(true);
  grpc::health::v1::HealthCheckRequest::descriptor();  // links in what reflection says of it
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();

  auto impl = std::make_unique<Impl>(frontend);
  SFI_ASSIGN_OR_RETURN(impl->listener, Listener::Bind(ip, port, {.protocol = "gRPC", .flag = "--grpc-port"}));
  impl->address = impl->listener->address();
  grpc::ServerBuilder builder;
  const PortRules& rules = frontend.options().ports;
  Configure(builder, rules);
  BoundUnseenCalls(builder, frontend.options());
  impl->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD, Credentials(rules));
  builder.RegisterService(&impl->service);
  builder.RegisterService(impl->vllm_service.get());
  impl->server = builder.BuildAndStart();
  SFI_CHECK(impl->server != nullptr);

  std::unique_ptr<GrpcServer> server(new GrpcServer(std::move(impl)));
  server->SetServing(false);  // before the first connection, since gRPC's health service starts out serving
  Listener& listener = *server->impl_->listener;
  listener.Start(rules.max_connections, [acceptor = server->impl_->acceptor.get(),
                                         port_socket = listener.descriptor()](const Listener::Accepted& accepted) {
    if (accepted.over_limit) return static_cast<void>(close(accepted.socket));
    grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
    connection.listener_fd = port_socket;
    connection.fd = accepted.socket;
    acceptor->HandleNewConnection(&connection);
  });
  return server;
}

GrpcServer::GrpcServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

GrpcServer::~GrpcServer() {
  impl_->listener.reset();
  impl_->server->Shutdown(std::chrono::system_clock::now() + kLastWordsGrace);
}

const std::string& GrpcServer::address() const { return impl_->address; }

void GrpcServer::SetServing(bool serving) {
  if (std::exchange(impl_->serving, serving) == serving) return;  // watchers get a message for every call
  for (const char* service : {"", v1::InferenceService::service_full_name(), kVllmServiceName}) {
    impl_->server->GetHealthCheckService()->SetServingStatus(service, serving);
  }
}

}  // namespace sfi
