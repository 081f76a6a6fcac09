#pragma once

#include <cstdint>

#include "kernels/common/attention_heads.h"
#include "kernels/common/drafts.h"
#include "kernels/common/host_device.h"

// A sliding-window layer has no pages. A request keeps its keys and values in a ring for each KV head, which is part of
// the slot's state. A row attends to the ring and to its own tokens, and then puts those in the ring.
namespace sfi {

inline constexpr int32_t kMaxWindowHeadDim = 256;

struct WindowShape : AttentionHeads {
  int32_t window = 0;  // the tokens that a query sees, its own included; zero in a model without such layers

  // With room for a row's drafts, so that a rejected one has overwritten nothing that is still needed.
  SFI_HOST_DEVICE constexpr int32_t ring_tokens() const { return window + kMaxDrafts + 1; }
  // A layer's rings are [KV head][position % ring_tokens][key, value][head_dim].
  SFI_HOST_DEVICE constexpr int64_t layer_elements() const {
    return int64_t{num_kv_heads} * ring_tokens() * 2 * head_dim;
  }
  SFI_HOST_DEVICE constexpr int64_t InRing(int32_t kv_head, int32_t position, bool value) const {
    return ((int64_t{kv_head} * ring_tokens() + position % ring_tokens()) * 2 + (value ? 1 : 0)) * head_dim;
  }
  SFI_HOST_DEVICE constexpr int64_t QueryInBatch(int32_t head, int64_t token) const {
    return token * qkv_width() + int64_t{head} * head_dim;
  }
  SFI_HOST_DEVICE constexpr int64_t InBatch(int32_t kv_head, int64_t token, bool value) const {
    return QueryInBatch(num_heads + (value ? num_kv_heads : 0) + kv_head, token);
  }
  SFI_HOST_DEVICE constexpr int32_t FirstVisible(int32_t position) const { return Max(position + 1 - window, 0); }
};

}  // namespace sfi
