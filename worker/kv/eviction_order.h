#pragma once

#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "worker/kv/prefix_index.h"
#include "worker/kv/return_odds.h"

namespace sfi {

// The pages that one tier could evict now, and the choice among them. An entry's `last_use` and `awaited_by` must not
// change while it is here.
class EvictionOrder {
 public:
  using Entry = PrefixIndex::Entry;

  void Insert(Entry& entry) { entries_.emplace(KeyOf(entry), &entry); }
  void Erase(const Entry& entry) { entries_.erase(KeyOf(entry)); }
  bool empty() const { return entries_.empty(); }

  // The page that is worth least. Pages that queued requests await go last, the latest arrival's first. There must be
  // one.
  Entry& First(const ReturnOdds& odds) const;
  std::vector<Entry*> AwaitedBy(int64_t arrival) const;

 private:
  enum class Kind : uint8_t { kFirstTurn, kLaterTurn, kAwaited };
  using Key = std::tuple<Kind, int64_t, uint64_t>;  // the time of the last use or of the arrival, and the serial

  static Key KeyOf(const Entry& entry);

  std::map<Key, Entry*> entries_;
};

}  // namespace sfi
