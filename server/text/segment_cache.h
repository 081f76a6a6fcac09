#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace sfi {

// The ids of recently encoded segments, which are the texts between special tokens. In a chat those are the messages,
// so a conversation's next turn is tokenized only where it is new. It serves one tokenizer, and any number of threads.
class SegmentCache {
 public:
  explicit SegmentCache(size_t capacity_bytes) : capacity_bytes_(capacity_bytes) {}

  // Appends the ids to `ids`, if it has them.
  bool Find(std::string_view key, std::vector<int32_t>& ids);
  // Drops the least recently used entries to make room.
  void Insert(std::string key, std::span<const int32_t> ids);
  size_t bytes() const;

 private:
  struct Entry {
    std::string key;
    std::vector<int32_t> ids;

    size_t bytes() const;
  };

  const size_t capacity_bytes_;
  mutable std::mutex mutex_;
  size_t bytes_ = 0;
  std::list<Entry> recent_first_;
  std::unordered_map<std::string_view, std::list<Entry>::iterator> by_key_;
};

// One caller's part of a cache. As with KV, scopes share nothing, so that a hit's speed tells nobody of another's text.
struct ScopedSegments {
  SegmentCache* cache = nullptr;  // null for none
  std::string_view scope;
};

}  // namespace sfi
