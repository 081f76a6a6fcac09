#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/policy.h"

namespace sfi {

// Up to the policy's echo_pages context pages below position `limit`: its trail, and then those around earlier
// occurrences of the end of `tokens`, best first. These reach far enough past each for a row of `row_tokens`.
std::vector<int32_t> FindEchoPages(std::span<const int32_t> tokens, int32_t limit, const Policy& policy,
                                   int32_t row_tokens = 1);

}  // namespace sfi
