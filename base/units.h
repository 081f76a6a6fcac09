#pragma once

namespace sfi {

inline constexpr double kGibibyte = 1 << 30;

}  // namespace sfi
