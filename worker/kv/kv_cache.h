#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "kernels/common/kv_layout.h"
#include "worker/kv/page_pool.h"

namespace sfi {

// The page pool, with an index of the prefixes that its pages hold.
//
// The index is a tree of full pages. Whoever holds a page of it holds all its ancestors, and releases them last to
// first. So eviction, which takes the page that was released longest ago, takes leaves before their parents.
class KvCache {
 public:
  explicit KvCache(int32_t num_pages) : pool_(num_pages), entries_(num_pages) {}

  int32_t available() const { return pool_.available(); }
  int32_t referenced() const { return pool_.referenced(); }

  // Returns a page to write to, evicting one if need be. There must be one available.
  int32_t Allocate();
  // Returns the pages of the longest indexed prefix of `tokens`, each with a new reference.
  std::vector<int32_t> AcquirePrefix(std::string_view salt, std::span<const int32_t> tokens);
  // Offers pages[index], which is full and will not be written again, as the KV of its share of `tokens`. The pages
  // before it must be in the index. False if a page with the same content is in use; the offer may be repeated later.
  bool Publish(std::string_view salt, std::span<const int32_t> tokens, std::span<const int32_t> pages, int32_t index);
  // Drops a reference to each page of one page table.
  void Release(std::span<const int32_t> pages);

 private:
  // Compared in full, so a hash collision cannot give a hit.
  struct Key {
    uint64_t parent = 0;  // the serial of the page before; zero for a first page
    std::string salt;     // only for a first page
    std::array<int32_t, kPageTokens> tokens{};

    bool operator==(const Key&) const = default;
    template <typename Hash>
    friend Hash AbslHashValue(Hash hash, const Key& key) {
      return Hash::combine(std::move(hash), key.parent, key.salt, key.tokens);
    }
  };
  struct Entry {
    const Key* key = nullptr;  // into index_; null if the page is not indexed
    uint64_t serial = 0;       // names the content, and is never used again
  };

  Key KeyOf(std::string_view salt, std::span<const int32_t> tokens, std::span<const int32_t> earlier_pages) const;

  PagePool pool_;
  absl::node_hash_map<Key, int32_t> index_;
  std::vector<Entry> entries_;  // by page
  uint64_t last_serial_ = 0;
};

}  // namespace sfi
