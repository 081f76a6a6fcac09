#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "base/lazy_memory.h"
#include "kernels/common/kv_layout.h"

namespace sfi {

// One KV head's share of a page, and which of its tokens to read.
struct MaskedCell {
  const void* elements;                 // [K, V][kPageTokens][head_dim]
  uint16_t mask;                        // bit i stands for token i
  const TokenScales* scales = nullptr;  // [kPageTokens] if the elements are FP8; otherwise they are bf16
};

// The page pool in host memory. Threads may write different tokens at once.
class KvPool {
 public:
  static absl::StatusOr<KvPool> Create(const KvLayout& layout, KvType type = KvType::kBf16);

  const KvLayout& layout() const { return layout_; }

  // Rounds a key and a value of head_dim floats into the pool, and tags them with the key's length: after rounding to
  // bf16, but before rounding to FP8.
  void Write(int64_t cell, int32_t token, const float* key, const float* value);
  void Read(int64_t cell, int32_t token, float* key, float* value) const;
  void Copy(int64_t from_cell, int32_t from_token, int64_t to_cell, int32_t to_token);
  // Copies every byte of a page, from a pool that differs at most in its number of pages.
  void CopyPage(const KvPool& source, int32_t from_page, int32_t to_page);

  MaskedCell Masked(int64_t cell, uint16_t mask) const {
    return {ElementAt(layout_.KeyOffset(cell, 0)), mask, ScalesAt(cell, 0)};
  }
  TokenTag& tag(int64_t cell, int32_t token) const {
    return static_cast<TokenTag*>(tags_.get())[KvLayout::TagOffset(cell, token)];
  }

 private:
  KvPool() = default;
  void* ElementAt(int64_t offset) const { return static_cast<char*>(elements_.get()) + offset * ElementBytes(type_); }
  TokenScales* ScalesAt(int64_t cell, int32_t token) const {
    return scales_ ? static_cast<TokenScales*>(scales_.get()) + KvLayout::TagOffset(cell, token) : nullptr;
  }

  KvLayout layout_;
  KvType type_ = KvType::kBf16;
  LazyMemory elements_;
  LazyMemory tags_;
  LazyMemory scales_;  // only for FP8
};

// The tokens that one page table gives one KV head in one layer.
struct HeadView {
  const KvPool& pool;
  std::span<const int32_t> pages;
  int32_t layer;
  int32_t head;

  int64_t CellOf(int32_t position) const { return pool.layout().Cell(layer, pages[position / kPageTokens], head); }
  TokenTag& TagOf(int32_t position) const { return pool.tag(CellOf(position), position % kPageTokens); }

  // Appends the cells of positions [begin, end), where `begin` starts a page.
  void AppendCells(int32_t begin, int32_t end, std::vector<MaskedCell>& cells) const;
};

}  // namespace sfi
