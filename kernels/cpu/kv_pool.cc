#include "kernels/cpu/kv_pool.h"

#include <algorithm>
#include <cmath>

#include "common/check.h"
#include "common/status_macros.h"
#include "kernels/cpu/attention_kernel.h"
#include "kernels/cpu/bf16.h"
#include "kernels/cpu/vector_math.h"

namespace sfi {

absl::StatusOr<KvPool> KvPool::Create(const KvLayout& layout) {
  SFI_CHECK(layout.head_dim == 64 || layout.head_dim == kMaxHeadDim);
  KvPool pool;
  pool.layout_ = layout;
  SFI_ASSIGN_OR_RETURN(pool.elements_,
                       ReserveMemory(layout.KeyOffset(layout.NumCells(), 0) * int64_t{sizeof(uint16_t)}));
  SFI_ASSIGN_OR_RETURN(pool.tags_,
                       ReserveMemory(KvLayout::TagOffset(layout.NumCells(), 0) * int64_t{sizeof(TokenTag)}));
  return pool;
}

void KvPool::Write(int64_t cell, int32_t token, const float* key, const float* value) {
  uint16_t* stored_key = mutable_elements() + layout_.KeyOffset(cell, token);
  uint16_t* stored_value = mutable_elements() + layout_.ValueOffset(cell, token);
  const size_t head_dim = layout_.head_dim;
  float rounded_key[kMaxHeadDim];
  for (size_t i = 0; i < head_dim; ++i) {
    stored_key[i] = FloatToBf16(key[i]);
    rounded_key[i] = Bf16ToFloat(stored_key[i]);
  }
  std::transform(value, value + head_dim, stored_value, FloatToBf16);
  tag(cell, token).key_norm = std::sqrt(SumOfSquares({rounded_key, head_dim}));
}

void KvPool::Copy(int64_t from_cell, int32_t from_token, int64_t to_cell, int32_t to_token) {
  uint16_t* base = mutable_elements();
  std::copy_n(base + layout_.KeyOffset(from_cell, from_token), layout_.head_dim,
              base + layout_.KeyOffset(to_cell, to_token));
  std::copy_n(base + layout_.ValueOffset(from_cell, from_token), layout_.head_dim,
              base + layout_.ValueOffset(to_cell, to_token));
}

void HeadView::AppendCells(int32_t begin, int32_t end, std::vector<MaskedCell>& cells) const {
  for (int32_t position = begin; position < end; position += kPageTokens) {
    const auto tokens = static_cast<uint32_t>(Min(end - position, kPageTokens));
    cells.push_back({pool.elements(CellOf(position)), static_cast<uint16_t>((1U << tokens) - 1)});
  }
}

}  // namespace sfi
