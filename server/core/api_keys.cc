#include "server/core/api_keys.h"

#include "absl/strings/match.h"

namespace sfi {
namespace {

bool EqualInConstantTime(std::string_view offered, std::string_view key) {
  if (key.empty()) return false;
  volatile size_t difference = offered.size() ^ key.size();  // volatile keeps the compiler from leaving early
  for (size_t i = 0; i < offered.size(); ++i) {
    difference = difference | static_cast<unsigned char>(offered[i] ^ key[i % key.size()]);
  }
  return difference == 0;
}

}  // namespace

bool IsAuthorized(std::span<const std::string> keys, std::string_view authorization) {
  if (keys.empty()) return true;
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, {kScheme.data(), kScheme.size()})) {
    return false;
  }
  bool matched = false;
  for (const std::string& key : keys) matched |= EqualInConstantTime(authorization.substr(kScheme.size()), key);
  return matched;
}

}  // namespace sfi
