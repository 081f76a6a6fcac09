#pragma once

#include <cstdint>
#include <vector>

#include "worker/ranks/collective.h"

namespace sfi {

// Links, by rank, for ranks that are threads of this process and work in host memory. `replicas` divides `ranks`.
std::vector<RankLinks> LinkThreads(int32_t ranks, int32_t replicas);

}  // namespace sfi
