#include "kernels/cpu/window_attention.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <vector>

#include "kernels/cpu/vector_math.h"

namespace sfi {

float AttendInWindow(const WindowShape& shape, const WindowRow& row, int32_t token, int32_t head, const float* qkv,
                     float* output) {
  const size_t head_dim = shape.head_dim;
  const int32_t kv_head = head / shape.group_size();
  const auto cached = [&](int32_t position, bool value) -> std::span<const float> {
    if (position < row.first_position) return {row.rings + shape.InRing(kv_head, position, value), head_dim};
    return {qkv + shape.InBatch(kv_head, row.first_token + position - row.first_position, value), head_dim};
  };
  const int32_t last = row.first_position + token;
  const int32_t first = shape.FirstVisible(last);
  const float* query = qkv + shape.QueryInBatch(head, row.first_token + token);
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
  std::vector<float> logits(last + 1 - first);
  for (int32_t position = first; position <= last; ++position)
    logits[position - first] = scale * Dot(cached(position, false), query);
  const auto log_sum = static_cast<float>(LogSumExp(logits));

  float* sums = output + (int64_t{row.first_token + token} * shape.num_heads + head) * head_dim;
  std::fill_n(sums, head_dim, 0);
  for (int32_t position = first; position <= last; ++position)
    AddScaled(cached(position, true), std::exp(logits[position - first] - log_sum), sums);
  return log_sum;
}

void FillRings(const WindowShape& shape, const WindowRow& row, const float* qkv) {
  for (int32_t token = Max(row.num_tokens - shape.ring_tokens(), 0); token < row.num_tokens; ++token) {
    for (int32_t head = 0; head < shape.num_kv_heads; ++head) {
      for (const bool value : {false, true}) {
        std::copy_n(qkv + shape.InBatch(head, row.first_token + token, value), shape.head_dim,
                    row.rings + shape.InRing(head, row.first_position + token, value));
      }
    }
  }
}

}  // namespace sfi
