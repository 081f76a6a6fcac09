#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "kernels/common/sparse_prefill.h"
#include "kernels/common/trigger.h"
#include "kernels/cpu/kv_pool.h"
#include "kernels/cpu/thread_pool.h"

namespace sfi {

// The queries of a step: [token][KV head][group][head_dim], with `stride` floats from one token to the next.
struct QueryBatch {
  const float* values;
  int64_t stride;
  int32_t group;

  // Fills `out` with [count][group][head_dim] for one KV head, divided by the square root of head_dim.
  void Gather(int32_t first_token, int32_t count, int32_t head, int32_t head_dim, std::vector<float>& out) const;
};

// One request's part in a step: its last `num_tokens` positions, whose KV is already in its pages.
struct AttentionRow {
  int32_t first_token = 0;  // in the step
  int32_t num_tokens = 0;
  int32_t length = 0;
  std::span<const int32_t> context_pages;
  std::span<const int32_t> packed_pages;
  bool decodes = false;             // it has few tokens, however long it is
  std::optional<FastView> fast;     // for a fast step; otherwise attention is dense. Both are causal.
  std::vector<int32_t> echo_pages;  // of a fast step, as indices into context_pages
  SparseBlocks sparse;              // of a prefill
};

// Divides one layer's attention among threads: a prefill by ranges of queries, and a decode row by ranges of pages
// (split-KV). The ranges depend on neither the other rows nor the number of threads, so the result does not either.
class PagedAttention {
 public:
  PagedAttention(const KvPool& pool, int32_t group, ThreadPool& threads)
      : pool_(pool), group_(group), threads_(threads) {}

  // Once for a step. `rows` must last until its last Run.
  void Plan(std::span<const AttentionRow> rows);
  // out: [token][KV head][group][head_dim]. log_sums: [token][KV head][group], the log-sum-exps of the logits.
  void Run(int32_t layer, const QueryBatch& queries, float* out, float* log_sums);

 private:
  enum class Source { kContext, kPacked, kSummary, kEcho };
  struct Task {
    const AttentionRow* row;
    int32_t first_query;  // in the row
    int32_t num_queries;
    Source source;
    int32_t begin;  // token range of the context or the packed buffer
    int32_t end;
    int32_t partial;      // index of its first query's partial result, or -1 if it gives the whole
    int32_t choice = -1;  // index of its query block's Choice, if that is sparse
  };
  struct Choice {
    const AttentionRow* row;
    int32_t block;
    std::vector<std::vector<int32_t>> pages;  // by KV head, for the current layer: see ChoosePages
  };
  struct Merge {
    int32_t token;
    int32_t first_partial;
    int32_t end_partial;
    int32_t stride;  // from one of its partial results to the next
  };

  // Of the queries at positions [begin, end).
  void PlanPrefill(const AttentionRow& row, int32_t begin, int32_t end, int32_t choice = -1);
  void PlanDecode(const AttentionRow& row);
  void RunChoice(Choice& choice, int32_t layer, int32_t head, const QueryBatch& queries) const;
  void ListCells(const Task& task, int32_t layer, int32_t head, std::vector<MaskedCell>& cells) const;
  void RunTask(const Task& task, int32_t layer, int32_t head, const QueryBatch& queries, float* out, float* log_sums);
  void RunMerge(const Merge& merge, float* out, float* log_sums) const;
  int64_t num_heads() const { return int64_t{pool_.layout().num_kv_heads} * group_; }

  const KvPool& pool_;
  int32_t group_;
  ThreadPool& threads_;
  std::vector<Task> tasks_;  // each runs once for every KV head
  std::vector<Choice> choices_;
  std::vector<Merge> merges_;
  int32_t num_partials_ = 0;
  std::vector<float> partial_outputs_;   // [partial][query head][head_dim]
  std::vector<float> partial_log_sums_;  // [partial][query head]
};

}  // namespace sfi
