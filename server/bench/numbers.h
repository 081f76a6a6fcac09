#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_format.h"

// Figures that may be missing, and how tables show them.
namespace sfi::bench {

// By nearest rank. `percent` is from 1 to 100.
inline std::optional<double> Percentile(std::vector<double> values, int64_t percent) {
  if (values.empty()) return std::nullopt;
  const auto ranked = values.begin() + (std::ssize(values) * percent - 1) / 100;
  std::ranges::nth_element(values, ranked);
  return *ranked;
}

inline std::string Fixed(std::optional<double> value, int digits) {
  return value ? absl::StrFormat("%.*f", digits, *value) : "-";
}

inline std::string Percent(std::optional<double> share) { return share ? Fixed(*share * 100, 1) + "%" : "-"; }

}  // namespace sfi::bench
