#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "server/dispatch/fair_share.h"

namespace sfi {

class Metrics;

// Of all requests that are being received or served: about a thousand prompts of 256K tokens.
inline constexpr int64_t kMaxHeldRequestBytes = int64_t{1} << 30U;

inline ClientId ClientAt(std::string_view ip) { return std::hash<std::string_view>()(ip); }

// Who sent one request, and the memory that it is charged for. Whatever keeps the request's data keeps this too.
class Caller {
 public:
  // `key` counts the API keys from 1, and is 0 if the server has none.
  Caller(int32_t key, ClientId address, FairShare& request_bytes, Metrics& metrics)
      : key_(key), claim_(request_bytes, key > 0 ? key : address), metrics_(metrics) {}

  int32_t key() const { return key_; }
  ClientId client() const { return claim_.client(); }
  int64_t bytes() const { return bytes_; }
  // Says how large the request has become. Only before it is handed to the Frontend.
  absl::Status Charge(int64_t bytes);

 private:
  int32_t key_;
  FairShare::Claim claim_;
  Metrics& metrics_;
  int64_t bytes_ = 0;
};

}  // namespace sfi
