#include <cuda_fp16.h>

#include <algorithm>
#include <cmath>
#include <numbers>

#include "tests/cuda/scene.h"
#include "tests/cuda/transfers.h"
#include "tests/parity/selection_probe.h"

namespace sfi {
namespace {

using cuda::Bf16;
using cuda::Download;
using cuda::Scene;
using cuda::Upload;

template <typename Norm>
void SetKeyNorms(const Scene& scene, int32_t length, Norm norm) {
  std::vector<TokenTag> tags(scene.state().pool.layout.NumCells() * kPageTokens);
  for (int32_t position = 0; position < length; ++position) {
    for (int32_t head = 0; head < scene.config().num_kv_heads; ++head) {
      const int64_t cell = scene.ContextCell(0, 0, position, head);
      tags[KvLayout::TagOffset(cell, position % kPageTokens)].key_norm = norm(position, head);
    }
  }
  Upload(scene.state().pool.tags, tags);
}

ProbedSelection Select(const Scene& scene, const Policy& policy, int32_t length, const Bf16* queries) {
  const cuda::DeviceState& state = scene.state();
  const int32_t kv_heads = scene.config().num_kv_heads;
  const int32_t candidates = policy.NumCandidates(length);
  const cuda::SelectorJob job{.policy = policy, .length = length, .first_query = queries != nullptr ? 0 : -1};
  Upload(state.step.jobs, {job});
  Upload(state.step.header,
         {{.num_jobs = 1, .num_chunks = job.NumChunks(), .any_exclusivity = policy.exclusivity != 0}});
  cuda::SelectorLayer layer = scene.SelectorLayerOf(0);
  layer.queries = queries;
  layer.query_stride = scene.config().query_width();
  cuda::SelectAndPack(layer, {}, nullptr);

  const std::vector<TokenTag> tags = Download(state.pool.tags, state.pool.layout.NumCells() * kPageTokens);
  const float* scores = state.selector[0].FinalScores(policy) + policy.sink;
  ProbedSelection selection;
  for (int32_t head = 0; head < kv_heads; ++head) {
    std::ranges::copy(Download(scores + cuda::PositionOffset(job, kv_heads, head), candidates),
                      std::back_inserter(selection.scores));
    for (int32_t place = 0; place < policy.NumPacked(length); ++place) {
      const int64_t cell = scene.PackedCell(0, 0, place, head);
      selection.positions.push_back(tags[KvLayout::TagOffset(cell, place % kPageTokens)].packed.position);
    }
  }
  return selection;
}

}  // namespace

ProbedSelection SelectFromLogitsCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                     std::span<const float> logits, std::span<const float> key_norms) {
  const int32_t heads = kv_heads * group;
  const Scene scene(cuda::AttentionConfig(1, heads, kv_heads, 64), {{length, policy}});
  SetKeyNorms(scene, length,
              [&](int32_t position, int32_t head) { return key_norms[size_t{1} * head * length + position]; });
  std::vector<cuda::RecordedLogit> recorded(cuda::LogitOffset(0, length, heads, heads), __half_as_ushort(NAN));
  std::vector<cuda::LogNormalisers> normalisers;
  for (int32_t head = 0; head < heads; ++head) {
    std::vector<float> row(length);
    for (int32_t i = 0; i < length; ++i) {
      row[i] = logits[size_t{1} * head * length + i] * std::numbers::log2e_v<float>;
      recorded[cuda::LogitOffset(0, length, heads, head) + cuda::RecordedPlace(i)] = __half_as_ushort(row[i]);
    }
    double total = 0;
    for (int32_t i = 0; i < policy.NumCandidates(length); ++i) total += std::exp2(double{row[policy.sink + i]});
    normalisers.push_back({.candidates = static_cast<float>(std::log2(total))});
  }
  Upload(scene.state().recorded[0].logits, recorded);
  Upload(scene.state().recorded[0].normalisers, normalisers);
  return Select(scene, policy, length, nullptr);
}

ProbedSelection SelectFromPromptCuda(const Policy& policy, int32_t length, int32_t kv_heads, int32_t group,
                                     int32_t head_dim, std::span<const uint16_t> queries,
                                     std::span<const uint16_t> keys) {
  const Scene scene(cuda::AttentionConfig(1, kv_heads * group, kv_heads, head_dim), {{length, policy}});
  const cuda::DeviceState& state = scene.state();
  const KvLayout& layout = state.pool.layout;
  std::vector<Bf16> elements(layout.NumCells() * layout.CellElements(), cuda::kBf16Nan);
  SetKeyNorms(scene, length, [&](int32_t position, int32_t head) {
    const std::span key = keys.subspan((size_t{1} * position * kv_heads + head) * head_dim, head_dim);
    const int64_t cell = scene.ContextCell(0, 0, position, head);
    std::ranges::copy(key, elements.begin() + layout.KeyOffset(cell, position % kPageTokens));
    float squares = 0;
    for (const Bf16 bits : key) squares += cuda::Widen(bits) * cuda::Widen(bits);
    return std::sqrt(squares);
  });
  Upload(state.pool.Key<Bf16>(0, 0), elements);
  Upload(state.activations.qkv[0], {queries.begin(), queries.end()});
  return Select(scene, policy, length, state.activations.qkv[0]);
}

std::vector<int32_t> EchoPagesCuda(std::span<const int32_t> tokens, int32_t limit, const Policy& policy) {
  const auto length = static_cast<int32_t>(tokens.size());
  const Scene scene(cuda::AttentionConfig(1, 1, 1, 64), {{length}});
  const cuda::DeviceState& state = scene.state();
  Upload(state.slots.tokens, {tokens.begin(), tokens.end()});
  Upload(state.step.header, {{.num_decode_rows = 1}});
  Upload(state.step.rows, {{.length = length,
                            .kind = StepKind::kFast,
                            .echo_entries = policy.echo_pages,
                            .trail_entries = policy.TrailPages(),
                            .window_start = limit}});
  cuda::FindEchoPages(state.slots, state.step, state.echo, 1, nullptr);
  return Download(state.step.echo_pages, Download(state.step.rows, 1)[0].echo_found);
}

}  // namespace sfi
