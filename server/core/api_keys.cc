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

std::optional<int32_t> FindApiKey(std::span<const std::string> keys, std::string_view authorization) {
  if (keys.empty()) return 0;
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase({authorization.data(), authorization.size()}, {kScheme.data(), kScheme.size()})) {
    return std::nullopt;
  }
  std::optional<int32_t> matched;
  for (int32_t i = 0; i < std::ssize(keys); ++i) {
    if (EqualInConstantTime(authorization.substr(kScheme.size()), keys[i])) matched = i + 1;
  }
  return matched;
}

}  // namespace sfi
