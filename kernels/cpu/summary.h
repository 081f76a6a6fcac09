#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/cpu/kv_pool.h"

namespace sfi {

// Makes one KV head's summary of the candidates that were not chosen. See kernels/common/summary.h.
class Summary {
 public:
  // `evidence` has every candidate's, in any unit. Only the samples' is kept.
  explicit Summary(std::span<const float> evidence);

  // `chosen` are candidates. Candidate 0 is at `first_position` of the context.
  void Write(std::span<const int32_t> chosen, const HeadView& context, int32_t first_position, KvPool& pool,
             int64_t cell, int32_t token) const;

 private:
  int32_t candidates_;
  std::vector<float> evidence_;  // by sample
};

}  // namespace sfi
