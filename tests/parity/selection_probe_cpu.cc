#include <algorithm>
#include <numeric>

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/echo.h"
#include "kernels/cpu/selector.h"
#include "tests/parity/selection_probe.h"

namespace sfi {
namespace {

// One layer of one request, on pages in reverse order.
class Bench {
 public:
  Bench(const Policy& policy, int32_t length, int32_t kv_heads, int32_t head_dim)
      : pages_(PagesFor(length) + policy.PackedPages()),
        pool_(KvPool::Create({1, static_cast<int32_t>(pages_.size()), kv_heads, head_dim}).value()),
        threads_(2),
        row_{.num_tokens = kPromptQueries,
             .length = length,
             .context_pages = std::span(pages_).first(PagesFor(length)),
             .packed_pages = std::span(pages_).subspan(PagesFor(length))},
        num_packed_(policy.NumPacked(length)),
        selector_(pool_, threads_, policy, 0, row_) {
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  KvPool& pool() { return pool_; }
  Selector& selector() { return selector_; }
  HeadView Context(int32_t head) const { return {pool_, row_.context_pages, 0, head}; }

  ProbedSelection Finish() {
    selector_.SelectAndPack();
    ProbedSelection selection{.scores = selector_.scores()};
    for (int32_t head = 0; head < pool_.layout().num_kv_heads; ++head) {
      const HeadView packed{pool_, row_.packed_pages, 0, head};
      for (int32_t i = 0; i < num_packed_; ++i) selection.positions.push_back(packed.TagOf(i).packed.position);
    }
    return selection;
  }

 private:
  std::vector<int32_t> pages_;
  KvPool pool_;
  ThreadPool threads_;
  AttentionRow row_;
  int32_t num_packed_;
  Selector selector_;
};

std::vector<float> Widen(std::span<const uint16_t> bits) {
  std::vector<float> values(bits.size());
  std::ranges::transform(bits, values.begin(), Bf16ToFloat);
  return values;
}

}  // namespace

ProbedSelection SelectFromLogitsCpu(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                    std::span<const float> logits, std::span<const float> key_norms) {
  Bench bench(policy, length, kv_heads, /*head_dim=*/64);
  for (int32_t head = 0; head < kv_heads; ++head) {
    for (int32_t position = 0; position < length; ++position) {
      bench.Context(head).TagOf(position).key_norm = key_norms[head * length + position];
    }
    for (int32_t row = 0; row < group; ++row)
      bench.selector().AddEvidence(head, &logits[(head * group + row) * length]);
  }
  return bench.Finish();
}

ProbedSelection SelectFromPromptCpu(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                    int32_t head_dim, std::span<const uint16_t> queries,
                                    std::span<const uint16_t> keys) {
  Bench bench(policy, length, kv_heads, head_dim);
  for (int32_t position = 0; position < length; ++position) {
    for (int32_t head = 0; head < kv_heads; ++head) {
      const std::vector<float> key = Widen(keys.subspan((position * kv_heads + head) * head_dim, head_dim));
      bench.pool().Write(bench.Context(head).CellOf(position), position % kPageTokens, key.data(), key.data());
    }
  }
  const std::vector<float> wide_queries = Widen(queries);
  bench.selector().AddEvidenceFromQueries({wide_queries.data(), kv_heads * group * head_dim, group}, kPromptQueries);
  return bench.Finish();
}

std::vector<int32_t> EchoPagesCpu(std::span<const int32_t> tokens, int32_t limit, const Policy& policy) {
  return FindEchoPages(tokens, limit, policy);
}

}  // namespace sfi
