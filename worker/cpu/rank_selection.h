#pragma once

#include "kernels/cpu/selector.h"
#include "worker/ranks/collective.h"

namespace sfi {

// Ends a selection to which each rank has added the evidence of its own query heads, and picks what one rank with all
// the heads would. Ranks exchange nothing unless they replicate a KV head, or the policy has exclusivity.
void SelectWithRanks(Selector& selector, const RankLinks& links);

}  // namespace sfi
