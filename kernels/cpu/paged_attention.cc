#include "kernels/cpu/paged_attention.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "kernels/cpu/attention_kernel.h"
#include "kernels/cpu/page_choice.h"

namespace sfi {
namespace {

constexpr int32_t kDecodeRunTokens = 1024;
// Enough query rows that widening a block of keys and values is a small part of the work on it.
constexpr int32_t kPrefillRunRows = 192;

// The tokens of context page `index` that the first `count` of a packed buffer do not hold.
uint16_t NotPacked(const HeadView& packed, int32_t count, int32_t index) {
  const int32_t first = index * kPageTokens;
  int32_t low = 0;
  for (int32_t high = count; low < high;) {
    const int32_t middle = (low + high) / 2;
    if (packed.TagOf(middle).packed.position < first) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  uint32_t held = 0;
  for (; low < count && packed.TagOf(low).packed.position < first + kPageTokens; ++low) {
    held |= 1U << static_cast<uint32_t>(packed.TagOf(low).packed.position - first);
  }
  return static_cast<uint16_t>(~held);
}

}  // namespace

void QueryBatch::Gather(int32_t first_token, int32_t count, int32_t head, int32_t head_dim,
                        std::vector<float>& out) const {
  const int64_t width = int64_t{group} * head_dim;
  const float scale = 1 / std::sqrt(static_cast<float>(head_dim));
  out.resize(count * width);
  for (int64_t token = 0; token < count; ++token) {
    const float* from = values + (first_token + token) * stride + head * width;
    std::transform(from, from + width, &out[token * width], [scale](float value) { return value * scale; });
  }
}

void PagedAttention::Plan(std::span<const AttentionRow> rows) {
  tasks_.clear();
  choices_.clear();
  merges_.clear();
  num_partials_ = 0;
  for (const AttentionRow& row : rows) {
    if (row.decodes || row.num_tokens == 1) {
      PlanDecode(row);
      continue;
    }
    int32_t next = row.length - row.num_tokens;
    for (int32_t block = 0; block < row.sparse.count(); ++block) {
      const int32_t begin = row.sparse.PagesBefore(block) * kPageTokens;
      PlanPrefill(row, next, begin);
      next = begin + kQueryBlockTokens;
      PlanPrefill(row, begin, next, static_cast<int32_t>(choices_.size()));
      choices_.push_back({&row, block, std::vector<std::vector<int32_t>>(pool_.layout().num_kv_heads)});
    }
    PlanPrefill(row, next, row.length);
  }
  // The longest first, so that the threads finish together.
  std::ranges::stable_sort(tasks_, std::greater(),
                           [](const Task& task) { return int64_t{task.num_queries} * (task.end - task.begin); });
  partial_log_sums_.resize(num_partials_ * num_heads());
  partial_outputs_.resize(partial_log_sums_.size() * pool_.layout().head_dim);
}

void PagedAttention::PlanPrefill(const AttentionRow& row, int32_t begin, int32_t end, int32_t choice) {
  const int32_t run = Max(kPrefillRunRows / group_, 1);
  const int32_t context_begin = choice < 0 ? 0 : begin;  // the chosen pages stand for what comes before
  for (int32_t first = begin; first < end; first += run) {
    const int32_t count = Min(run, end - first);
    tasks_.push_back({&row, first - (row.length - row.num_tokens), count, Source::kContext, context_begin,
                      first + count, -1, choice});
  }
}

void PagedAttention::PlanDecode(const AttentionRow& row) {
  const int32_t first_partial = num_partials_;
  const auto add_runs = [&](Source source, int32_t begin, int32_t end) {
    for (; begin < end; begin += kDecodeRunTokens) {
      tasks_.push_back({&row, 0, row.num_tokens, source, begin, Min(begin + kDecodeRunTokens, end), num_partials_});
      num_partials_ += row.num_tokens;
    }
  };
  add_runs(Source::kContext, row.fast ? row.fast->window_start : 0, row.length);
  if (row.fast) {
    add_runs(Source::kPacked, 0, row.fast->packed_tokens);
    add_runs(Source::kSummary, row.fast->packed_tokens, row.fast->packed_tokens + row.fast->summaries);
    add_runs(Source::kEcho, 0, static_cast<int32_t>(row.echo_pages.size()) * kPageTokens);
  }
  for (int32_t i = 0; i < row.num_tokens; ++i) {
    merges_.push_back({row.first_token + i, first_partial + i, num_partials_, row.num_tokens});
  }
}

void PagedAttention::Run(int32_t layer, const QueryBatch& queries, float* out, float* log_sums) {
  const int32_t kv_heads = pool_.layout().num_kv_heads;
  threads_.ForEach(static_cast<int32_t>(choices_.size()) * kv_heads,
                   [&](int32_t index) { RunChoice(choices_[index / kv_heads], layer, index % kv_heads, queries); });
  threads_.ForEach(static_cast<int32_t>(tasks_.size()) * kv_heads, [&](int32_t index) {
    RunTask(tasks_[index / kv_heads], layer, index % kv_heads, queries, out, log_sums);
  });
  threads_.ForEach(static_cast<int32_t>(merges_.size()),
                   [&](int32_t index) { RunMerge(merges_[index], out, log_sums); });
}

void PagedAttention::RunChoice(Choice& choice, int32_t layer, int32_t head, const QueryBatch& queries) const {
  const AttentionRow& row = *choice.row;
  const int32_t head_dim = pool_.layout().head_dim;
  const int32_t first_token =
      row.first_token + row.sparse.PagesBefore(choice.block) * kPageTokens - (row.length - row.num_tokens);
  const QueryBatch last_of_pages{queries.values + (first_token + kPageTokens - 1) * queries.stride,
                                 kPageTokens * queries.stride, group_};
  std::vector<float> probes;
  last_of_pages.Gather(0, kQueryBlockPages, head, head_dim, probes);
  choice.pages[head] = ChoosePages(row.sparse, choice.block, {probes.data(), kQueryBlockPages * group_, head_dim},
                                   {pool_, row.context_pages, layer, head});
}

void PagedAttention::ListCells(const Task& task, int32_t layer, int32_t head, std::vector<MaskedCell>& cells) const {
  const AttentionRow& row = *task.row;
  const HeadView context{pool_, row.context_pages, layer, head};
  const HeadView packed{pool_, row.packed_pages, layer, head};
  cells.clear();
  if (task.choice >= 0) {
    for (const int32_t page : choices_[task.choice].pages[head]) {
      context.AppendCells(page * kPageTokens, (page + 1) * kPageTokens, cells);
    }
  }
  if (task.source == Source::kSummary) {
    cells.push_back(pool_.Masked(packed.CellOf(task.begin), static_cast<uint16_t>(1U << task.begin % kPageTokens)));
    return;
  }
  if (task.source != Source::kEcho) {
    (task.source == Source::kPacked ? packed : context).AppendCells(task.begin, task.end, cells);
    return;
  }
  const int32_t packed_tokens = row.fast ? row.fast->packed_tokens : 0;
  for (int32_t i = task.begin / kPageTokens; i < task.end / kPageTokens; ++i) {
    const int32_t index = row.echo_pages[i];
    cells.push_back(pool_.Masked(context.CellOf(index * kPageTokens), NotPacked(packed, packed_tokens, index)));
  }
}

void PagedAttention::RunTask(const Task& task, int32_t layer, int32_t head, const QueryBatch& queries, float* out,
                             float* log_sums) {
  thread_local std::vector<MaskedCell> cells;
  thread_local std::vector<float> gathered;
  thread_local std::vector<float> results;
  const int32_t head_dim = pool_.layout().head_dim;
  const int32_t first_token = task.row->first_token + task.first_query;
  ListCells(task, layer, head, cells);
  queries.Gather(first_token, task.num_queries, head, head_dim, gathered);
  const QueryRows rows{gathered.data(), task.num_queries * group_, head_dim};
  const int32_t first_length = task.row->length - task.row->num_tokens + task.first_query + 1;
  const int32_t end_visible = task.source == Source::kContext ? first_length : task.end;
  results.resize(gathered.size() + rows.count);
  float* own_log_sums = &results[gathered.size()];
  const auto chosen = static_cast<int32_t>(task.choice < 0 ? 0 : choices_[task.choice].pages[head].size());
  AttendToCells(rows, cells, {end_visible + (chosen - task.begin / kPageTokens) * kPageTokens, group_}, results.data(),
                own_log_sums);

  const bool summarises = task.source == Source::kSummary;
  const float bias = summarises ? HeadView{pool_, task.row->packed_pages, layer, head}.TagOf(task.begin).logit_bias : 0;
  const bool whole = task.partial < 0;
  const int64_t width = int64_t{group_} * head_dim;
  for (int64_t query = 0; query < task.num_queries; ++query) {
    const int64_t index = ((whole ? first_token : task.partial) + query) * num_heads() + int64_t{head} * group_;
    std::copy_n(&results[query * width], width, (whole ? out : partial_outputs_.data()) + index * head_dim);
    for (int32_t member = 0; member < group_; ++member) {
      (whole ? log_sums : partial_log_sums_.data())[index + member] = own_log_sums[query * group_ + member] + bias;
    }
  }
}

void PagedAttention::RunMerge(const Merge& merge, float* out, float* log_sums) const {
  const int64_t head_dim = pool_.layout().head_dim;
  for (int64_t head = 0; head < num_heads(); ++head) {
    const int64_t first = merge.first_partial * num_heads() + head;
    const int64_t end = merge.end_partial * num_heads();
    const int64_t stride = merge.stride * num_heads();
    float largest = -INFINITY;
    for (int64_t i = first; i < end; i += stride) largest = Max(largest, partial_log_sums_[i]);

    float sums[kMaxHeadDim] = {};
    float total = 0;
    for (int64_t i = first; i < end; i += stride) {
      const float weight = std::exp(partial_log_sums_[i] - largest);
      total += weight;
      for (int64_t dim = 0; dim < head_dim; ++dim) sums[dim] += weight * partial_outputs_[i * head_dim + dim];
    }
    log_sums[merge.token * num_heads() + head] = largest + std::log(total);
    float* to = out + (merge.token * num_heads() + head) * head_dim;
    for (int64_t dim = 0; dim < head_dim; ++dim) to[dim] = sums[dim] / total;
  }
}

}  // namespace sfi
