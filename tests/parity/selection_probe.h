#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/policy.h"

// Each device's Selector and echo search on inputs that a test chooses. Only the policy's sink, selected, recent and
// scoring fields matter: `length` is at least `sink`, but need not be one at which the policy selects.
namespace sfi {

struct ProbedSelection {
  std::vector<float> scores;       // [KV heads][Policy::NumCandidates]
  std::vector<int32_t> positions;  // [KV heads][Policy::NumPacked], read back from the packed pages' tags
};

// logits: [KV heads][group][length], in natural log units. key_norms: [KV heads][length].
ProbedSelection SelectFromLogitsCpu(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                    std::span<const float> logits, std::span<const float> key_norms);
ProbedSelection SelectFromLogitsCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                     std::span<const float> logits, std::span<const float> key_norms);

// queries: bf16 [kPromptQueries][KV heads * group][head_dim], unscaled. keys: bf16 [length][KV heads][head_dim].
ProbedSelection SelectFromPromptCpu(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                    int32_t head_dim, std::span<const uint16_t> queries,
                                    std::span<const uint16_t> keys);
ProbedSelection SelectFromPromptCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                     int32_t head_dim, std::span<const uint16_t> queries,
                                     std::span<const uint16_t> keys);

// Indices of context pages, best first. `limit` is a multiple of kPageTokens, below the number of tokens.
std::vector<int32_t> EchoPagesCpu(std::span<const int32_t> tokens, int32_t limit, const Policy& policy);
std::vector<int32_t> EchoPagesCuda(std::span<const int32_t> tokens, int32_t limit, const Policy& policy);

}  // namespace sfi
