#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/container/node_hash_map.h"
#include "kernels/common/kv_layout.h"
#include "worker/kv/return_odds.h"
#include "worker/step/block_copy.h"

namespace sfi {

// A tree of the token prefixes that are cached, with one entry for each full page. It records where an entry's data
// is, but owns no storage and evicts nothing: KvCache does that.
class PrefixIndex {
 public:
  // Compared in full, so a hash collision cannot give a hit.
  struct Key {
    uint64_t parent = 0;  // the serial of the entry before; zero for a first page
    std::string salt;     // only for a first page
    std::array<int32_t, kPageTokens> tokens{};

    bool operator==(const Key&) const = default;
    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Key& key) {
      return Hash::combine(std::move(hash), key.parent, key.salt, key.tokens);
    }
  };

  // Its address is stable until it is erased.
  struct Entry {
    const Key* key = nullptr;
    uint64_t serial = 0;              // never used again
    Block page;                       // on the device or on the host
    bool is_branch = false;           // prompts part here, so its snapshot serves several conversations
    bool is_superseded = false;       // the last request that resumed from its snapshot saves a later one
    std::optional<int32_t> snapshot;  // of the state after its last token

    // KvCache keeps these, for eviction.
    Entry* parent = nullptr;
    int32_t children = 0;
    int32_t device_children = 0;
    LastUse last_use;
    std::optional<int64_t> awaited_by;  // the arrival of a request that was queued with this prefix
  };

  // The key of page `index` of `tokens`. `parent` is the entry of the page before, or null for the first.
  static Key KeyOf(std::string_view salt, std::span<const int32_t> tokens, size_t index, const Entry* parent);

  Entry* Find(const Key& key);
  // Also says whether the entry is new, in which case the caller sets its page.
  std::pair<Entry&, bool> FindOrInsert(Key key);
  void Erase(const Entry& entry) { entries_.erase(entries_.find(*entry.key)); }

 private:
  absl::node_hash_map<Key, Entry> entries_;
  uint64_t last_serial_ = 0;
};

}  // namespace sfi
