// The only file that includes Beast and Asio, which are slow to compile.
#include "server/http/http_server.h"

#include <unistd.h>

#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <chrono>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/status_macros.h"
#include "server/core/listener.h"

namespace sfi {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using boost::system::error_code;
using Tcp = asio::ip::tcp;
using Request = http::request<http::string_body>;

constexpr uint32_t kMaxHeaderBytes = 16 << 10;
constexpr uint64_t kMaxBodyBytes = 64 << 10;                  // no route reads a body
constexpr auto kExchangeTimeout = std::chrono::seconds(120);  // above the idle time of common proxies' connections
constexpr auto kLinger = std::chrono::seconds(2);

HttpResponse RefusalFor(const error_code& error) {
  if (error == http::error::body_limit) {
    return {.status = 413, .body = absl::StrCat("the body is over the limit of ", kMaxBodyBytes, " bytes\n")};
  }
  if (error == http::error::header_limit) {
    return {.status = 431, .body = absl::StrCat("the header is over the limit of ", kMaxHeaderBytes, " bytes\n")};
  }
  return {.status = 400, .body = absl::StrCat("not a valid HTTP/1.1 request: ", error.message(), "\n")};
}

// Lives as long as a read or a write of its own is pending.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(Tcp::socket socket, const std::vector<HttpRoute>& routes)
      : socket_(std::move(socket)), timer_(socket_.get_executor()), routes_(routes) {}

  void Read() {
    CloseAfter(kExchangeTimeout);
    parser_ = std::make_unique<http::request_parser<http::string_body>>();
    parser_->header_limit(kMaxHeaderBytes);
    parser_->body_limit(kMaxBodyBytes);
    http::async_read(socket_, buffer_, *parser_, Then(&Connection::OnRead));
  }

 private:
  using Handler = std::function<void(const error_code&, size_t)>;

  Handler Then(void (Connection::*next)(const error_code&)) {
    return [self = shared_from_this(), next](const error_code& error, size_t /*bytes*/) { (*self.*next)(error); };
  }

  void CloseAfter(std::chrono::seconds timeout) {
    timer_.expires_after(timeout);
    timer_.async_wait([weak = weak_from_this()](error_code error) {
      if (const auto self = weak.lock(); self && !error) self->socket_.close(error);
    });
  }

  void OnRead(const error_code& error) {
    const bool is_malformed = error.category() == make_error_code(http::error::end_of_stream).category();
    if (error && (!is_malformed || error == http::error::end_of_stream)) return;
    response_ = {};
    const Request& request = parser_->get();
    HttpResponse answer = error ? RefusalFor(error) : Route(request);
    response_.result(answer.status);
    response_.version(request.version());
    response_.keep_alive(!error && request.keep_alive());
    response_.set(http::field::content_type, answer.content_type);
    response_.content_length(answer.body.size());
    if (request.method() != http::verb::head) response_.body() = std::move(answer.body);
    http::async_write(socket_, response_, Then(&Connection::OnWritten));
  }

  HttpResponse Route(const Request& request) {
    const std::string_view target = request.target();
    const std::string_view path = target.substr(0, target.find('?'));
    const std::string_view method = request.method() == http::verb::head ? "GET" : request.method_string();
    std::string allowed;
    for (const HttpRoute& route : routes_) {
      if (route.path != path) continue;
      if (route.method == method) return route.handle();
      absl::StrAppend(&allowed, allowed.empty() ? "" : ", ", route.method);
    }
    if (allowed.empty()) return {.status = 404, .body = "no such path\n"};
    response_.set(http::field::allow, allowed);
    return {.status = 405, .body = absl::StrCat("this path takes ", allowed, "\n")};
  }

  void OnWritten(const error_code& error) {
    if (error) return;
    if (response_.keep_alive()) return Read();
    // Closing with input unread would reset the connection, and the client could lose the response.
    error_code shutdown_error;
    socket_.shutdown(Tcp::socket::shutdown_send, shutdown_error);
    CloseAfter(kLinger);
    Discard(shutdown_error);
  }

  void Discard(const error_code& error) {
    if (!error) socket_.async_read_some(buffer_.prepare(kMaxHeaderBytes), Then(&Connection::Discard));
  }

  Tcp::socket socket_;
  asio::steady_timer timer_;
  const std::vector<HttpRoute>& routes_;
  boost::beast::flat_buffer buffer_{kMaxHeaderBytes + 2 * kMaxBodyBytes};
  std::unique_ptr<http::request_parser<http::string_body>> parser_;
  http::response<http::string_body> response_;
};

}  // namespace

struct HttpServer::Impl {
  std::vector<HttpRoute> routes;
  asio::io_context io{1};
  std::unique_ptr<Listener> listener;
  std::thread thread;

  // On the listener's thread.
  void Adopt(int descriptor, const Tcp& protocol) {
    Tcp::socket socket(io);
    error_code error;
    socket.assign(protocol, descriptor, error);
    if (error) {
      close(descriptor);
      return;
    }
    asio::post(io, [connection = std::make_shared<Connection>(std::move(socket), routes)] { connection->Read(); });
  }
};

absl::StatusOr<std::unique_ptr<HttpServer>> HttpServer::Start(const std::string& host, int32_t port,
                                                              std::vector<HttpRoute> routes) {
  auto impl = std::make_unique<Impl>();
  impl->routes = std::move(routes);
  SFI_ASSIGN_OR_RETURN(impl->listener, Listener::Bind(host, port, {.protocol = "HTTP", .flag = "--port"}));
  const Tcp protocol = impl->listener->is_ipv6() ? Tcp::v6() : Tcp::v4();
  impl->listener->Start([server = impl.get(), protocol](int socket) { server->Adopt(socket, protocol); });
  impl->thread = std::thread([io = &impl->io] {
    const auto also_when_idle = asio::make_work_guard(*io);
    io->run();
  });
  return std::unique_ptr<HttpServer>(new HttpServer(std::move(impl)));
}

HttpServer::HttpServer(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}

HttpServer::~HttpServer() {
  impl_->listener.reset();
  impl_->io.stop();
  impl_->thread.join();
}

std::string HttpServer::ip() const { return impl_->listener->ip(); }

std::string HttpServer::address() const { return impl_->listener->address(); }

}  // namespace sfi
