#include "server/text/segment_cache.h"

#include <utility>

namespace sfi {

size_t SegmentCache::Entry::bytes() const {
  constexpr size_t kOverhead = 192;  // of the list, the map and the allocator
  return key.capacity() + ids.size() * sizeof(int32_t) + kOverhead;
}

bool SegmentCache::Find(std::string_view key, std::vector<int32_t>& ids) {
  const std::scoped_lock lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return false;
  recent_first_.splice(recent_first_.begin(), recent_first_, found->second);
  ids.insert(ids.end(), found->second->ids.begin(), found->second->ids.end());
  return true;
}

void SegmentCache::Insert(std::string key, std::span<const int32_t> ids) {
  Entry entry{std::move(key), {ids.begin(), ids.end()}};
  // One huge text should not empty the cache.
  if (entry.bytes() > capacity_bytes_ / 8) return;
  const std::scoped_lock lock(mutex_);
  if (by_key_.contains(entry.key)) return;
  bytes_ += recent_first_.emplace_front(std::move(entry)).bytes();
  by_key_.emplace(recent_first_.front().key, recent_first_.begin());
  for (; bytes_ > capacity_bytes_; recent_first_.pop_back()) {
    bytes_ -= recent_first_.back().bytes();
    by_key_.erase(recent_first_.back().key);
  }
}

size_t SegmentCache::bytes() const {
  const std::scoped_lock lock(mutex_);
  return bytes_;
}

}  // namespace sfi
