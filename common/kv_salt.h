#pragma once

#include <bit>
#include <cstdint>
#include <string>

#include "absl/strings/str_cat.h"
#include "common/generation.h"
#include "kernels/common/sparse_prefill.h"

namespace sfi {

// Names the way in which the KV of such a prompt is computed. It is empty for exact KV.
inline std::string PrefillMethod(const Policy& policy, int32_t prompt_length) {
  if (!HasSparseBlocks(policy, prompt_length)) return {};
  return absl::StrCat(std::bit_cast<uint32_t>(policy.prefill_share), ",", policy.prefill_floor, ",",
                      policy.prefill_tail);
}

// Requests share cached prefixes only if these are equal. The client's part comes last, so it cannot pose as a method.
inline std::string KvSalt(const TokenRequest& request) {
  return absl::StrCat(PrefillMethod(request.policy, static_cast<int32_t>(request.prompt.size())), ":",
                      request.cache_salt);
}

}  // namespace sfi
