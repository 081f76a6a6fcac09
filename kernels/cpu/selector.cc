#include "kernels/cpu/selector.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "base/check.h"
#include "kernels/common/layer_budget.h"
#include "kernels/common/selector_math.h"
#include "kernels/cpu/attention_kernel.h"
#include "kernels/cpu/vector_math.h"

namespace sfi {
namespace {

constexpr int32_t kQueriesAtOnce = 12;  // bounds the logits that a thread holds
constexpr int32_t kCandidatesPerTask = 2048;

void AddSoftmax(std::span<const float> logits, float weight, std::vector<float>& sums) {
  const auto log_sum = static_cast<float>(LogSumExp(logits));
  sums.resize(logits.size());
  for (size_t i = 0; i < logits.size(); ++i) sums[i] += weight * std::exp(logits[i] - log_sum);
}

// The largest of values[j - before] to values[j + after] for every j, by doubling the window's width.
std::vector<float> SlidingMax(std::span<const float> values, int32_t before, int32_t after) {
  const size_t width = before + after + 1;
  std::vector<float> maxima(values.size() + width - 1, -INFINITY);
  std::ranges::copy(values, maxima.begin() + before);
  for (size_t covered = 1; covered < width;) {
    const size_t step = Min(covered, width - covered);
    for (size_t j = 0; j + step < maxima.size(); ++j) maxima[j] = Max(maxima[j], maxima[j + step]);
    covered += step;
  }
  maxima.resize(values.size());
  return maxima;
}

// The indices of the `count` highest scores in ascending order, with ties to the lower index. No score is NaN.
std::vector<int32_t> Highest(std::span<const float> scores, int32_t count) {
  std::vector<int32_t> indices;
  if (count == 0) return indices;
  std::vector<float> ranked(scores.begin(), scores.end());
  std::ranges::nth_element(ranked, ranked.begin() + count - 1, std::greater());
  const float lowest = ranked[count - 1];
  auto ties = std::count(ranked.begin(), ranked.begin() + count, lowest);
  indices.reserve(count);
  for (int32_t j = 0; j < std::ssize(scores); ++j) {
    if (scores[j] > lowest || (scores[j] == lowest && ties-- > 0)) indices.push_back(j);
  }
  return indices;
}

}  // namespace

Selector::Selector(KvPool& pool, ThreadPool& threads, const Policy& policy, int32_t layer, const AttentionRow& row)
    : pool_(pool),
      threads_(threads),
      policy_(policy),
      layer_(layer),
      row_(row),
      candidates_(policy.NumCandidates(row.length)),
      scores_(int64_t{pool.layout().num_kv_heads} * candidates_),
      attention_(pool.layout().num_kv_heads),
      coverages_(pool.layout().num_kv_heads),
      summaries_(pool.layout().num_kv_heads) {
  SFI_CHECK(std::ssize(row.packed_pages) >= policy.PackedPages());
}

void Selector::AddEvidenceFromQueries(const QueryBatch& queries, int32_t count, std::optional<FastView> outgoing) {
  if (outgoing) outgoing_tokens_ = outgoing->packed_tokens;
  if (candidates_ == 0 && !outgoing) return;
  const int32_t head_dim = pool_.layout().head_dim;
  const int32_t end = outgoing ? row_.length : policy_.sink + candidates_;
  const int64_t stride = RoundUp(end, kBlockTokens);
  const int32_t num_rows = count * queries.group;
  threads_.ForEach(pool_.layout().num_kv_heads, [&](int32_t head) {
    std::vector<MaskedCell> cells;
    HeadView{pool_, row_.context_pages, layer_, head}.AppendCells(0, end, cells);
    std::vector<float> gathered;
    queries.Gather(row_.first_token + row_.num_tokens - count, count, head, head_dim, gathered);
    std::vector<float> logits(Min(num_rows, kQueriesAtOnce) * stride);
    for (int32_t first = 0; first < num_rows; first += kQueriesAtOnce) {
      const QueryRows rows{&gathered[int64_t{first} * head_dim], Min(kQueriesAtOnce, num_rows - first), head_dim};
      ComputeLogits(rows, cells, logits.data(), stride);
      for (int32_t i = 0; i < rows.count; ++i) {
        const std::span<const float> row = std::span(logits).subspan(i * stride, end);
        AddEvidence(head, row.data());
        if (outgoing) AddSoftmax(row, 1.0F / static_cast<float>(num_rows), attention_[head]);
      }
    }
    if (outgoing) coverages_[head] = ShareInView(head, *outgoing);
  });
}

double Selector::ShareInView(int32_t head, const FastView& view) const {
  const HeadView packed{pool_, row_.packed_pages, layer_, head};
  const std::vector<float>& attention = attention_[head];
  double share = std::accumulate(attention.begin() + view.window_start, attention.end(), 0.0);
  for (int32_t i = 0; i < view.packed_tokens; ++i) share += attention[packed.TagOf(i).packed.position];
  return Min(share, 1.0);
}

void Selector::UpdateDrifts(std::span<float> drifts) const {
  const FastView view = ViewOfFastStep(policy_, row_.length, row_.length);
  for (int32_t head = 0; head < std::ssize(drifts); ++head) {
    drifts[head] =
        NextDrift(drifts[head], static_cast<float>(ShareInView(head, view)), static_cast<float>(coverages_[head]));
  }
}

double Selector::coverage() const {
  return std::reduce(coverages_.begin(), coverages_.end()) / static_cast<double>(coverages_.size());
}

void Selector::AddEvidence(int32_t head, const float* logits) {
  if (candidates_ > 0) AddRootOfSoftmax(std::span(logits + policy_.sink, candidates_), ScoresOf(head).data());
}

void Selector::SelectAndPack() {
  Score();
  if (policy_.exclusivity != 0) ApplyExclusivity(scores_);
  Pack();
}

void Selector::Score() {
  if (candidates_ > 0) threads_.ForEach(pool_.layout().num_kv_heads, [this](int32_t head) { ScoreHead(head); });
}

void Selector::Pack() {
  threads_.ForEach(pool_.layout().num_kv_heads, [this](int32_t head) { PackHead(head); });
}

void Selector::ScoreHead(int32_t head) {
  const std::span<float> scores = ScoresOf(head);
  const HeadView context{pool_, row_.context_pages, layer_, head};
  std::vector<float> priors(candidates_);
  FusionSums sums;
  for (int32_t j = 0; j < candidates_; ++j) {
    scores[j] *= scores[j];
    priors[j] = UnnormalisedPrior(context.TagOf(policy_.sink + j).key_norm, PositionPrior(j, candidates_));
    const double f = scores[j];
    const double r = priors[j];
    sums = {sums.f + f, sums.r + r, sums.ff + f * f, sums.fr + f * r, sums.rr + r * r};
  }
  if (policy_.NumSummaries(row_.length) > 0) summaries_[head].emplace(scores);
  const Fusion fusion = Fuse(sums, policy_.prior_clip);
  for (int32_t j = 0; j < candidates_; ++j) scores[j] = fusion.Score(scores[j], priors[j]);

  const std::vector<float> behind = SlidingMax(scores, policy_.reach, 0);
  for (int32_t j = 0; j < candidates_; ++j) scores[j] = (scores[j] + behind[j]) / 2;
  const std::vector<float> around = SlidingMax(scores, kNmsRadius, kNmsRadius);
  for (int32_t j = 0; j < candidates_; ++j) scores[j] -= policy_.nms * (around[j] - scores[j]);
}

void Selector::ApplyExclusivity(std::span<const float> layer_scores) {
  const int64_t end = std::ssize(layer_scores);
  const float lowest_log_share = std::log(kSelectorEpsilon);
  threads_.ForEach(CeilDiv(candidates_, kCandidatesPerTask), [&](int32_t task) {
    for (int32_t j = task * kCandidatesPerTask; j < Min((task + 1) * kCandidatesPerTask, candidates_); ++j) {
      float largest = -INFINITY;
      for (int64_t i = j; i < end; i += candidates_) largest = Max(largest, layer_scores[i]);
      float sum = 0;
      for (int64_t i = j; i < end; i += candidates_) sum += std::exp((layer_scores[i] - largest) / 2);
      const float log_sum = std::log(sum);
      for (int64_t i = j; i < std::ssize(scores_); i += candidates_) {
        scores_[i] += policy_.exclusivity * Max((scores_[i] - largest) / 2 - log_sum, lowest_log_share);
      }
    }
  });
}

void Selector::PackHead(int32_t head) {
  const std::span<float> scores = ScoresOf(head);
  // A row that has gone wrong must still get a full, ordered buffer.
  std::ranges::replace_if(
      scores, [](float score) { return std::isnan(score); }, -INFINITY);
  const int32_t num_packed = policy_.NumPacked(row_.length);
  const HeadView context{pool_, row_.context_pages, layer_, head};
  const HeadView packed{pool_, row_.packed_pages, layer_, head};
  for (int32_t i = policy_.sink; policy_.memory > 0 && i < outgoing_tokens_; ++i) {
    const PackedTag held = packed.TagOf(i).packed;
    float& score = scores[held.position - policy_.sink];
    score = Max(score, RememberedScore(held.score_code, policy_.memory));
  }
  const std::vector<int32_t> chosen = Highest(scores, num_packed - policy_.sink);
  for (int32_t i = 0; i < num_packed; ++i) {
    const int32_t position = i < policy_.sink ? i : policy_.sink + chosen[i - policy_.sink];
    pool_.Copy(context.CellOf(position), position % kPageTokens, packed.CellOf(i), i % kPageTokens);
    packed.TagOf(i).packed = {static_cast<uint32_t>(position),
                              ScoreCode(i < policy_.sink ? 0 : scores[position - policy_.sink])};
  }
  if (const std::optional<Summary>& summary = summaries_[head]) {
    summary->Write(chosen, context, policy_.sink, pool_, packed.CellOf(num_packed), num_packed % kPageTokens);
  }
}

}  // namespace sfi
