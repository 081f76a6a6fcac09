#include <algorithm>
#include <bit>
#include <cmath>
#include <numbers>
#include <numeric>
#include <random>

#include "tests/parity/selection_probe.h"
#include "worker/cuda/device_state.h"

namespace sfi {
namespace {

using cuda::Bf16;

template <typename T>
void Upload(T* target, const std::vector<T>& values) {
  SFI_CUDA_CHECK(cudaMemcpy(target, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
}

template <typename T>
std::vector<T> Download(const T* source, size_t count) {
  std::vector<T> values(count);
  SFI_CUDA_CHECK(cudaMemcpy(values.data(), source, count * sizeof(T), cudaMemcpyDeviceToHost));
  return values;
}

// One layer and one slot on shuffled pages, in the executor's own arrays. All work is on the default stream.
class Bench {
 public:
  Bench(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group, int32_t head_dim)
      : policy_(policy), length_(length), pages_(PagesFor(length) + policy.PackedPages()) {
    config_ = {.num_layers = 1,
               .hidden_size = 8,
               .intermediate_size = 8,
               .num_heads = kv_heads * group,
               .num_kv_heads = kv_heads,
               .head_dim = head_dim,
               .vocab_size = 8};
    const WorkerLimits limits{.num_pages = static_cast<int32_t>(pages_.size()),
                              .max_model_len = length,
                              .max_num_seqs = 1,
                              .max_num_batched_tokens = kPromptQueries,
                              .selector_tokens = RoundUp(length, kPageTokens)};
    state = cuda::AllocateFixedState(config_, {.max_packed_pages = policy.PackedPages()}, limits, memory_);
    cuda::AllocatePool(config_, KvType::kBf16, limits, memory_, state);
    SFI_CHECK(!memory_.exhausted());
    std::iota(pages_.begin(), pages_.end(), 0);
    std::shuffle(pages_.begin(), pages_.end(), std::mt19937(length));
    Upload(state.slots.context_pages, {pages_.begin(), pages_.begin() + PagesFor(length)});
    Upload(state.slots.packed_pages, {pages_.begin() + PagesFor(length), pages_.end()});
  }

  int64_t Cell(int32_t position, int32_t head) const {
    return state.pool.layout.Cell(0, pages_[position / kPageTokens], head);
  }

  template <typename Norm>
  void SetKeyNorms(Norm norm) const {
    std::vector<TokenTag> tags(state.pool.layout.NumCells() * kPageTokens);
    for (int32_t position = 0; position < length_; ++position) {
      for (int32_t head = 0; head < config_.num_kv_heads; ++head) {
        tags[KvLayout::TagOffset(Cell(position, head), position % kPageTokens)].key_norm = norm(position, head);
      }
    }
    Upload(state.pool.tags, tags);
  }

  Selection Select(const Bf16* queries) const {
    const int32_t candidates = policy_.NumCandidates(length_);
    const cuda::SelectorJob job{.policy = policy_, .length = length_, .first_query = queries != nullptr ? 0 : -1};
    Upload(state.step.jobs, {job});
    Upload(state.step.header, {{.num_jobs = 1, .num_chunks = CeilDiv(candidates, cuda::kSelectorChunk)}});
    cuda::SelectAndPack({state.pool, state.slots, state.step, state.selector, state.attention_logits[0], queries,
                         config_.query_width(), config_.num_heads, 0},
                        nullptr);
    const std::vector<TokenTag> tags = Download(state.pool.tags, state.pool.layout.NumCells() * kPageTokens);
    Selection selection;
    for (int32_t head = 0; head < config_.num_kv_heads; ++head) {
      const std::vector<float> scores =
          Download(state.selector.evidence + cuda::CandidateOffset(job, config_.num_kv_heads, head), candidates);
      selection.scores.insert(selection.scores.end(), scores.begin(), scores.end());
      for (int32_t place = 0; place < policy_.NumPacked(length_); ++place) {
        const int64_t cell = Cell(RoundUp(length_, kPageTokens) + place, head);
        selection.positions.push_back(tags[KvLayout::TagOffset(cell, place % kPageTokens)].position);
      }
    }
    return selection;
  }

  cuda::DeviceState state{};

 private:
  Policy policy_;
  int32_t length_;
  std::vector<int32_t> pages_;  // the context's, then the packed ones
  ModelConfig config_;
  cuda::DeviceArena memory_;
};

}  // namespace

Selection SelectFromLogitsCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                               std::span<const float> logits, std::span<const float> key_norms) {
  const Bench bench(policy, length, kv_heads, group, 64);
  bench.SetKeyNorms([&](int32_t position, int32_t head) { return key_norms[size_t{1} * head * length + position]; });
  const int32_t heads = kv_heads * group;
  std::vector<float> recorded(cuda::LogitOffset(0, length, heads, heads), NAN);
  for (int32_t head = 0; head < heads; ++head) {
    std::ranges::transform(logits.subspan(size_t{1} * head * length, length),
                           recorded.begin() + cuda::LogitOffset(0, length, heads, head),
                           [](float logit) { return logit * std::numbers::log2e_v<float>; });
  }
  Upload(bench.state.attention_logits[0], recorded);
  return bench.Select(nullptr);
}

Selection SelectFromPromptCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group, int32_t head_dim,
                               std::span<const uint16_t> queries, std::span<const uint16_t> keys) {
  const Bench bench(policy, length, kv_heads, group, head_dim);
  const KvLayout& layout = bench.state.pool.layout;
  constexpr Bf16 kNan = 0x7FC0;
  std::vector<Bf16> elements(layout.NumCells() * layout.CellElements(), kNan);
  bench.SetKeyNorms([&](int32_t position, int32_t head) {
    const std::span key = keys.subspan((size_t{1} * position * kv_heads + head) * head_dim, head_dim);
    std::ranges::copy(key, elements.begin() + layout.KeyOffset(bench.Cell(position, head), position % kPageTokens));
    float squares = 0;
    for (const uint32_t bits : key) squares += std::bit_cast<float>(bits << 16) * std::bit_cast<float>(bits << 16);
    return std::sqrt(squares);
  });
  Upload(bench.state.pool.Key<Bf16>(0, 0), elements);
  Upload(bench.state.activations.qkv[0], {queries.begin(), queries.end()});
  return bench.Select(bench.state.activations.qkv[0]);
}

std::vector<int32_t> EchoPagesCuda(std::span<const int32_t> tokens, int32_t limit, int32_t count) {
  const auto length = static_cast<int32_t>(tokens.size());
  const Bench bench(kDensePolicy, length, 1, 1, 64);
  const cuda::DeviceState& state = bench.state;
  Upload(state.slots.tokens, {tokens.begin(), tokens.end()});
  Upload(state.step.header, {{.num_decode_rows = 1}});
  Upload(state.step.rows, {{.length = length, .kind = StepKind::kFast, .echo_entries = count, .window_start = limit}});
  cuda::FindEchoPages(state.slots, state.step, state.echo, 1, nullptr);
  return Download(state.step.echo_pages, Download(state.step.rows, 1)[0].echo_found);
}

}  // namespace sfi
