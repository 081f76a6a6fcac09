#include "kernels/cpu/summary.h"

#include <cmath>
#include <numeric>

#include "kernels/common/summary.h"
#include "kernels/cpu/attention_kernel.h"

namespace sfi {

Summary::Summary(std::span<const float> evidence) : candidates_(static_cast<int32_t>(evidence.size())) {
  for (int32_t sample = 0; sample < NumSummarySamples(candidates_); ++sample) {
    evidence_.push_back(evidence[SampledCandidate(sample, candidates_)]);
  }
}

void Summary::Write(std::span<const int32_t> chosen, const HeadView& context, int32_t first_position, KvPool& pool,
                    int64_t cell, int32_t token) const {
  std::vector<float> weights = evidence_;
  for (const int32_t candidate : chosen) {
    const int32_t sample = SampleAround(candidate, candidates_);
    if (SampledCandidate(sample, candidates_) == candidate) weights[sample] = 0;
  }
  const float total = std::reduce(weights.begin(), weights.end());
  const bool has_weight = total > kLeastSummaryEvidence;

  float mean_key[kMaxHeadDim] = {};
  float mean_value[kMaxHeadDim] = {};
  float entropy = 0;
  for (int32_t sample = 0; has_weight && sample < std::ssize(weights); ++sample) {
    const int32_t position = first_position + SampledCandidate(sample, candidates_);
    const float weight = weights[sample] / total;
    float key[kMaxHeadDim];
    float value[kMaxHeadDim];
    pool.Read(context.CellOf(position), position % kPageTokens, key, value);
    for (int32_t i = 0; i < pool.layout().head_dim; ++i) {
      mean_key[i] += weight * key[i];
      mean_value[i] += weight * value[i];
    }
    entropy += EntropyTerm(weight);
  }
  pool.Write(cell, token, mean_key, mean_value);
  pool.tag(cell, token).logit_bias = has_weight ? SummaryBias(entropy, candidates_) : -INFINITY;
}

}  // namespace sfi
