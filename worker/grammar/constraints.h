#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/generation.h"
#include "worker/grammar/compiler_process.h"

namespace sfi {

// Follows each request that has a grammar, and says which tokens may come next. One thread makes all calls.
class Constraints {
 public:
  // `wake` is called on another thread when TakeReady may have something new.
  Constraints(GrammarOptions options, std::function<void()> wake);
  ~Constraints();

  // Holds the request until its grammar has been compiled.
  void Add(TokenRequest request);
  // Ignored unless the request is being held.
  void Cancel(RequestId id);
  // The requests that are held no longer. With a status other than OK, a request must end.
  std::vector<std::pair<TokenRequest, absl::Status>> TakeReady();

  // Must see every update, in order.
  void Observe(std::span<const RequestUpdate> updates);
  // Sets `masks` for the next token of each of `ids`, as Executor::SupplyMasks takes them. A request that has ended, or
  // must end, allows every token; the latter are returned, each with its error.
  std::vector<std::pair<RequestId, absl::Status>> FillMasks(std::span<const RequestId> ids,
                                                            std::vector<uint32_t>& masks);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace sfi
