#pragma once

#include <cstdint>

#include "kernels/cuda/device_views.h"

namespace sfi::cuda {

// One layer of a bf16 pool, with room for one full context. The prefill kernels read an FP8 pool through it: a chunk's
// attention costs far more than this copy of its context.
struct WidenedPages {
  Bf16* elements;
  const int32_t* page_table;  // 0, 1, 2...
  int32_t num_pages;
};

struct ContextToWiden {
  int32_t slot;
  int32_t first_page;  // in WidenedPages
  int32_t num_pages;
};

// `contexts` is on the device, and `most_pages` is the largest of their sizes.
void WidenPages(const KvPool& pool, int32_t layer, const Slots& slots, const ContextToWiden* contexts,
                int32_t num_contexts, int32_t most_pages, const WidenedPages& target, cudaStream_t stream);

}  // namespace sfi::cuda
