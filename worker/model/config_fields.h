#pragma once

#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "kernels/common/kv_layout.h"

namespace sfi {

// These are far above any real model's sizes, and low enough that the product of two stays in range.
inline constexpr int32_t kMaxWidth = 1 << 22;
inline constexpr int32_t kMaxCount = 1 << 12;
inline constexpr int32_t kMaxContext = 1 << kPositionBits;  // positions are exact in a float up to here, too

template <typename... Parts>
absl::Status RefuseConfig(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat("config.json: ", parts...));
}

// Typed access to the members of one object in a config.json, which must outlive it. A null counts as absent, and a
// member without a fallback is required. Errors name the member, after `prefix`.
class ConfigFields {
 public:
  ConfigFields(const nlohmann::json* object, std::string prefix) : object_(object), prefix_(std::move(prefix)) {}

  const nlohmann::json* Find(const char* key) const;
  bool Has(const char* key) const { return Find(key) != nullptr; }
  bool empty() const;

  // These three are empty if absent.
  absl::StatusOr<ConfigFields> Object(const char* key) const;
  absl::StatusOr<std::vector<int64_t>> Integers(const char* key) const;
  absl::StatusOr<std::vector<std::string>> Strings(const char* key) const;

  absl::StatusOr<double> Positive(const char* key, std::optional<double> fallback = {}) const;
  absl::StatusOr<int32_t> Size(const char* key, int32_t largest, std::optional<int32_t> fallback = {}) const;
  // As Size, but it may be zero.
  absl::StatusOr<int32_t> Count(const char* key, int32_t largest, int32_t fallback) const;
  absl::StatusOr<double> Number(const char* key, double fallback) const;
  absl::StatusOr<bool> Flag(const char* key, bool fallback = false) const;
  absl::StatusOr<std::string> Text(const char* key, const std::string& fallback) const;

 private:
  template <typename T, typename Test>
  absl::StatusOr<std::vector<T>> List(const char* key, Test is_item, const char* items) const;
  template <typename T>
  absl::StatusOr<T> OrMissing(const char* key, std::optional<T> fallback) const;

  const nlohmann::json* object_;
  std::string prefix_;
};

}  // namespace sfi
