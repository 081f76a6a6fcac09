#pragma once

#include <cstdint>

#include "kernels/common/host_device.h"

namespace sfi {

// One attention layer's heads. A token's projections are [query heads, key heads, value heads][head_dim].
struct AttentionHeads {
  int32_t num_heads = 0;
  int32_t num_kv_heads = 0;
  int32_t head_dim = 0;

  SFI_HOST_DEVICE constexpr int32_t group_size() const { return num_heads / num_kv_heads; }
  SFI_HOST_DEVICE constexpr int32_t query_width() const { return num_heads * head_dim; }
  SFI_HOST_DEVICE constexpr int32_t kv_width() const { return num_kv_heads * head_dim; }
  SFI_HOST_DEVICE constexpr int32_t qkv_width() const { return query_width() + 2 * kv_width(); }
};

}  // namespace sfi
