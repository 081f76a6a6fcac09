#pragma once

#include <cstdint>
#include <vector>

#include "kernels/common/sparse_prefill.h"
#include "kernels/cpu/attention_kernel.h"

namespace sfi {

// The pages before one query block that it reads in one KV head, as ascending indices into the context. `probes` are
// [page of the block][head of the group], and the block's own keys are in `context`.
std::vector<int32_t> ChoosePages(const SparseBlocks& blocks, int32_t block, const QueryRows& probes,
                                 const HeadView& context);

}  // namespace sfi
