#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/common/policy.h"
#include "kernels/cpu/kv_pool.h"
#include "kernels/cpu/paged_attention.h"
#include "kernels/cpu/summary.h"
#include "kernels/cpu/thread_pool.h"

namespace sfi {

// One request's selection in one layer, at a context of `length` tokens. docs/algorithm.md gives the formulas.
class Selector {
 public:
  Selector(KvPool& pool, ThreadPool& threads, const Policy& policy, int32_t layer, const AttentionRow& row);

  // Evidence from the queries of the row's last `count` tokens. Their logits are computed again, which costs a slow
  // step little and spares attention from keeping them. Given the view of the `outgoing` selection, and one token,
  // it also measures coverage, and Pack remembers that selection's scores.
  void AddEvidenceFromQueries(const QueryBatch& queries, int32_t count, std::optional<FastView> outgoing = {});
  // Evidence from one query's logits for the positions from 0 to at least the last candidate.
  void AddEvidence(int32_t head, const float* logits);

  // Until Score: [KV head][candidate], each a sum over queries, to which other ranks' queries can be added.
  std::span<float> evidence() { return scores_; }

  // Scores the candidates, and copies the sink and the best of them to the row's packed pages with their positions.
  void SelectAndPack();
  // Its stages, for a pool that has only some of the layer's KV heads. `layer_scores` are those of all, after Score.
  void Score();
  void ApplyExclusivity(std::span<const float> layer_scores);
  void Pack();

  // After Pack, if there was an outgoing selection: see NextDrift. `drifts` are by KV head.
  void UpdateDrifts(std::span<float> drifts) const;

  const Policy& policy() const { return policy_; }
  // The share of attention that fell on the outgoing view, as a mean over the query heads.
  double coverage() const;
  // After Score: [KV head][candidate]
  const std::vector<float>& scores() const { return scores_; }

 private:
  std::span<float> ScoresOf(int32_t head) {
    return std::span(scores_).subspan(int64_t{head} * candidates_, candidates_);
  }
  double ShareInView(int32_t head, const FastView& view) const;
  void ScoreHead(int32_t head);
  void PackHead(int32_t head);

  KvPool& pool_;
  ThreadPool& threads_;
  const Policy& policy_;
  int32_t layer_;
  const AttentionRow& row_;
  int32_t candidates_;
  int32_t outgoing_tokens_ = 0;
  std::vector<float> scores_;  // until ScoreHead, the sums over queries of the roots of their probabilities
  std::vector<std::vector<float>> attention_;      // by KV head and position: the mean over its queries, for coverage
  std::vector<double> coverages_;                  // by KV head
  std::vector<std::optional<Summary>> summaries_;  // by KV head
};

}  // namespace sfi
