#pragma once

#include <cstdint>
#include <list>
#include <span>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace sfi {

inline constexpr int32_t kPrefixStride = 64;

// Element i stands for the salt and the first (i + 1) * kPrefixStride tokens.
std::vector<uint64_t> PrefixHashes(std::string_view salt, std::span<const int32_t> prompt);

// The prompts lately sent to one worker, and so a guess at what its prefix cache holds. A wrong guess costs only time.
class PrefixMemory {
 public:
  // Forgets the least recent prefixes beyond `capacity_tokens`, ends before beginnings, as the cache does.
  void Remember(std::span<const uint64_t> hashes, int64_t capacity_tokens);
  int64_t MatchingTokens(std::span<const uint64_t> hashes) const;

 private:
  std::list<uint64_t> recent_first_;
  std::unordered_map<uint64_t, std::list<uint64_t>::iterator> places_;
};

}  // namespace sfi
