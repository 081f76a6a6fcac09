#include "server/dispatch/prefix_memory.h"

#include <algorithm>
#include <functional>

#include "kernels/common/sampling.h"

namespace sfi {

std::vector<uint64_t> PrefixHashes(std::string_view salt, std::span<const int32_t> prompt) {
  std::vector<uint64_t> hashes;
  uint64_t hash = std::hash<std::string_view>()(salt);
  for (size_t i = 0; i < prompt.size(); ++i) {
    hash = RandomBits(hash, prompt[i]);
    if ((i + 1) % kPrefixStride == 0) hashes.push_back(hash);
  }
  return hashes;
}

void PrefixMemory::Remember(std::span<const uint64_t> hashes, int64_t capacity_tokens) {
  for (auto hash = hashes.rbegin(); hash != hashes.rend(); ++hash) {
    const auto [place, is_new] = places_.try_emplace(*hash);
    if (is_new) place->second = recent_first_.insert(recent_first_.begin(), *hash);
    recent_first_.splice(recent_first_.begin(), recent_first_, place->second);
  }
  while (std::ssize(places_) * kPrefixStride > capacity_tokens) {
    places_.erase(recent_first_.back());
    recent_first_.pop_back();
  }
}

int64_t PrefixMemory::MatchingTokens(std::span<const uint64_t> hashes) const {
  const auto known = [this](uint64_t hash) { return places_.contains(hash); };
  return (std::partition_point(hashes.begin(), hashes.end(), known) - hashes.begin()) * kPrefixStride;
}

}  // namespace sfi
