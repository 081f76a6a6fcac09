#include "server/pool/request_table.h"

#include <utility>

namespace sfi {

void RequestTable::Add(PooledRequest request) {
  const RequestId id = request.id;
  request.sent = false;
  tokens_ += request.tokens;
  unsent_.push_back(id);
  requests_.emplace(id, std::move(request));
}

std::optional<PooledRequest> RequestTable::Cancel(RequestId id) {
  const auto entry = requests_.find(id);
  if (entry == requests_.end() || std::exchange(entry->second.cancelled, true)) return std::nullopt;
  if (entry->second.sent) {
    cancels_.push_back(id);
    return std::nullopt;
  }
  std::erase(unsent_, id);
  return Remove(entry);
}

std::optional<PooledRequest> RequestTable::Apply(const RequestUpdate& update) {
  const auto entry = requests_.find(update.id);
  if (entry == requests_.end() || !entry->second.sent) return std::nullopt;
  if (update.finish) return Remove(entry);
  PooledRequest& request = entry->second;
  if (!update.tokens.empty()) request.request.reset();
  request.tokens += std::ssize(update.tokens);
  tokens_ += std::ssize(update.tokens);
  return request;
}

Outbox RequestTable::TakeOutgoing() {
  Outbox outbox{.cancel = std::exchange(cancels_, {})};
  for (const RequestId id : std::exchange(unsent_, {})) {
    PooledRequest& request = requests_.at(id);
    request.sent = true;
    ++request.times_sent;
    outbox.add.push_back(request.request);
  }
  return outbox;
}

std::vector<PooledRequest> RequestTable::TakeAll() {
  std::vector<PooledRequest> all;
  while (!requests_.empty()) all.push_back(Remove(requests_.begin()));
  unsent_.clear();
  cancels_.clear();
  return all;
}

PooledRequest RequestTable::Remove(Requests::iterator entry) {
  tokens_ -= entry->second.tokens;
  return std::move(requests_.extract(entry).mapped());
}

}  // namespace sfi
