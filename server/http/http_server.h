#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace sfi {

struct HttpResponse {
  uint32_t status = 200;
  std::string content_type = "text/plain; charset=utf-8";
  std::string body;
};

struct HttpRoute {
  std::string method;  // a GET route also answers HEAD
  std::string path;
  std::function<HttpResponse()> handle;  // runs on the server's thread, so it must not block
};

// HTTP/1.1 with keep-alive, asynchronous on one thread of its own.
class HttpServer {
 public:
  // `host` is a name or an address. Port 0 picks a free one.
  static absl::StatusOr<std::unique_ptr<HttpServer>> Start(const std::string& host, int32_t port,
                                                           std::vector<HttpRoute> routes);
  ~HttpServer();  // closes every connection
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;

  std::string ip() const;  // as bound, with brackets for IPv6
  std::string address() const;

 private:
  struct Impl;
  explicit HttpServer(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace sfi
