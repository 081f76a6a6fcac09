#pragma once

#include <cstdint>
#include <vector>

#include "kernels/common/sparse_prefill.h"
#include "kernels/cuda/prefill_attention.h"

// Sparse prefill's choice of pages. Each query block gets a page list for each KV head, which ends with the block's own
// pages. PrefillAttention takes that list for a whole context, so its causal mask falls in the right place.
namespace sfi::cuda {

// The probes of a larger head would not fit a warp's registers, so it prefills densely.
inline constexpr int32_t kMaxSparseHeadDim = 256;

// The sparse blocks of one chunk.
struct SparseSpan {
  SparseBlocks blocks;
  int32_t first_page;   // where its context begins in PrefillOperands::page_table
  int32_t first_token;  // in the batch

  // The room for one list.
  SFI_HOST_DEVICE int32_t ListPages() const { return blocks.PagesRead(blocks.count() - 1) + kQueryBlockPages; }
  // For PrefillShape.
  SFI_HOST_DEVICE int32_t HeadPages() const { return blocks.count() * ListPages(); }
  // A span for each block, whose page table is ChoiceScratch::lists.
  std::vector<PrefillSpan> BlockSpans() const;
};

// A block's probes in one query head: for each, its largest logit in one page. They are fp16, in base 2.
struct alignas(16) ProbeLogits {
  uint32_t pairs[kQueryBlockPages / 2];
};

// Blocks choose in rounds, which keeps the logits small.
struct ChoiceScratch {
  int32_t round_blocks;
  ProbeLogits* logits;  // [KV head][block of the round][head of the group][page]
  float* scores;        // [KV head][block of the round][page]
  int32_t* lists;       // [KV head][block][SparseSpan::ListPages]

  static int32_t RoundBlocks(int32_t max_blocks, int32_t max_context_pages);
};

// Writes scratch.lists. It reads the queries, the page table and the layer's elements of `operands`.
void ChoosePages(const PrefillShape& shape, const SparseSpan& span, const PrefillOperands& operands,
                 const ChoiceScratch& scratch, cudaStream_t stream);

}  // namespace sfi::cuda
