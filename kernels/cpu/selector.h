#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "kernels/common/policy.h"
#include "kernels/cpu/kv_pool.h"
#include "kernels/cpu/paged_attention.h"
#include "kernels/cpu/thread_pool.h"

namespace sfi {

// One request's selection in one layer, at a context of `length` tokens. docs/algorithm.md gives the formulas.
class Selector {
 public:
  Selector(KvPool& pool, ThreadPool& threads, const Policy& policy, int32_t layer, const AttentionRow& row);

  // Evidence from the queries of the row's last `count` tokens. Their logits are computed again, which costs a slow
  // step little and spares attention from keeping them.
  void AddEvidenceFromQueries(const QueryBatch& queries, int32_t count);
  // Evidence from one query's logits for the positions from 0 to at least the last candidate.
  void AddEvidence(int32_t head, const float* logits);

  // Scores the candidates, and copies the sink and the best of them to the row's packed pages with their positions.
  void SelectAndPack();

  // After SelectAndPack: [KV head][candidate]
  const std::vector<float>& scores() const { return scores_; }

 private:
  std::span<float> ScoresOf(int32_t head) {
    return std::span(scores_).subspan(int64_t{head} * candidates_, candidates_);
  }
  void ScoreHead(int32_t head);
  void ApplyExclusivity();
  void PackHead(int32_t head);

  KvPool& pool_;
  ThreadPool& threads_;
  const Policy& policy_;
  int32_t layer_;
  const AttentionRow& row_;
  int32_t candidates_;
  std::vector<float> scores_;  // until ScoreHead, the sums over queries of the roots of their probabilities
};

}  // namespace sfi
