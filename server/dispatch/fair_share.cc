#include "server/dispatch/fair_share.h"

namespace sfi {

FairShare::Claim::~Claim() {
  if (held_ > 0) share_->GiveBack(client_, held_);
}

bool FairShare::Claim::GrowTo(int64_t amount) {
  if (amount <= held_) return true;
  if (!share_->Take(client_, amount - held_)) return false;
  held_ = amount;
  return true;
}

void FairShare::SetCapacity(int64_t capacity) {
  const std::lock_guard lock(mutex_);
  capacity_ = capacity;
}

int64_t FairShare::held() const {
  const std::lock_guard lock(mutex_);
  return total_;
}

bool FairShare::Take(ClientId client, int64_t amount) {
  const std::lock_guard lock(mutex_);
  int64_t& own = held_[client];
  const bool within_share = own + amount <= capacity_ / std::ssize(held_);
  if (total_ + amount > (within_share ? 2 * capacity_ : capacity_)) {
    if (own == 0) held_.erase(client);
    return false;
  }
  own += amount;
  total_ += amount;
  return true;
}

void FairShare::GiveBack(ClientId client, int64_t amount) {
  const std::lock_guard lock(mutex_);
  total_ -= amount;
  if ((held_[client] -= amount) == 0) held_.erase(client);
}

}  // namespace sfi
