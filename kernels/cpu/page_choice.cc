#include "kernels/cpu/page_choice.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>

namespace sfi {
namespace {

// Returns [probe][page].
std::vector<float> LargestLogits(const QueryRows& probes, const HeadView& context, int64_t num_pages) {
  constexpr int64_t kRunPages = 32;
  constexpr int64_t kRunTokens = kRunPages * kPageTokens;
  std::vector<MaskedCell> cells;
  context.AppendCells(0, static_cast<int32_t>(num_pages * kPageTokens), cells);
  std::vector<float> largest(probes.count * num_pages);
  std::vector<float> logits(probes.count * kRunTokens);
  for (int64_t first = 0; first < num_pages; first += kRunPages) {
    const int64_t count = Min(kRunPages, num_pages - first);
    ComputeLogits(probes, std::span(cells).subspan(first, count), logits.data(), kRunTokens);
    for (int64_t probe = 0; probe < probes.count; ++probe) {
      for (int64_t page = 0; page < count; ++page) {
        largest[probe * num_pages + first + page] =
            std::ranges::max(std::span(logits).subspan(probe * kRunTokens + page * kPageTokens, kPageTokens));
      }
    }
  }
  return largest;
}

// Each page's sum, over the probes, of a softmax over the pages that the probe sees.
std::vector<float> ScorePages(const QueryRows& probes, const HeadView& context, int32_t pages_before) {
  const int64_t num_pages = pages_before + kQueryBlockPages;
  const int32_t group = probes.count / kQueryBlockPages;
  std::vector<float> largest = LargestLogits(probes, context, num_pages);
  std::vector<float> scores(pages_before);
  for (int32_t probe = 0; probe < probes.count; ++probe) {
    const std::span<float> weights = std::span(largest).subspan(probe * num_pages, pages_before + probe / group + 1);
    const float top = std::ranges::max(weights);
    float total = 0;
    for (float& weight : weights) total += weight = std::exp(weight - top);
    if (std::isnan(total)) continue;  // scores must have an order
    for (int32_t page = 0; page < pages_before; ++page) scores[page] += weights[page] / total;
  }
  return scores;
}

}  // namespace

std::vector<int32_t> ChoosePages(const SparseBlocks& blocks, int32_t block, const QueryRows& probes,
                                 const HeadView& context) {
  const std::vector<float> scores = ScorePages(probes, context, blocks.PagesBefore(block));
  std::vector<int32_t> pages(scores.size());
  std::iota(pages.begin(), pages.end(), 0);
  const auto candidates = pages.begin() + kSinkPages;
  const auto rejected = candidates + blocks.NumChosen(block);
  const auto local = pages.begin() + blocks.CandidatesEnd(block);
  std::nth_element(candidates, rejected, local,
                   [&](int32_t a, int32_t b) { return scores[a] != scores[b] ? scores[a] > scores[b] : a < b; });
  std::sort(candidates, rejected);
  pages.erase(rejected, local);
  return pages;
}

}  // namespace sfi
