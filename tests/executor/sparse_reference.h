#pragma once

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/common/sparse_prefill.h"

namespace sfi {

// Sparse prefill in one KV head, written plainly from docs/sparse-prefill.md. Pages are indices into the context.
struct SparseReference {
  using Vector = std::span<const float>;

  // Those of the pages before the block that begins at position `block`.
  std::vector<double> Scores(int32_t block) const {
    std::vector<double> scores(block / kPageTokens);
    for (int32_t probe = block + kPageTokens - 1; probe < block + kQueryBlockTokens; probe += kPageTokens) {
      for (int32_t member = 0; member < group; ++member) {
        const Vector own = query(probe, member);
        std::vector<double> weights(PagesFor(probe + 1));
        for (int32_t position = 0; position <= probe; ++position) {
          weights[position / kPageTokens] = std::max(weights[position / kPageTokens], Weight(own, position));
        }
        const double total = std::reduce(weights.begin(), weights.end());
        for (size_t page = 0; page < scores.size(); ++page) scores[page] += weights[page] / total;
      }
    }
    return scores;
  }

  // The `count` pages before the block that it reads, ascending.
  static std::vector<int32_t> Choose(std::vector<double> scores, int32_t count) {
    std::fill_n(scores.begin(), kSinkPages, INFINITY);
    std::fill_n(scores.rbegin(), kLocalPages, INFINITY);
    std::vector<int32_t> pages(scores.size());
    std::iota(pages.begin(), pages.end(), 0);
    std::ranges::stable_sort(pages, std::greater(), [&](int32_t page) { return scores[page]; });
    pages.resize(count);
    std::ranges::sort(pages);
    return pages;
  }

  // Over `pages`, and the positions from `first` up to the query's own.
  std::vector<double> Attend(int32_t position, int32_t member, std::span<const int32_t> pages, int32_t first) const {
    const Vector own = query(position, member);
    std::vector<double> output(own.size());
    double total = 0;
    const auto add = [&](int32_t begin, int32_t end) {
      for (int32_t other = begin; other < end; ++other) {
        const double weight = Weight(own, other);
        const Vector values = value(other);
        total += weight;
        for (size_t i = 0; i < output.size(); ++i) output[i] += weight * values[i];
      }
    };
    for (const int32_t page : pages) add(page * kPageTokens, (page + 1) * kPageTokens);
    add(first, position + 1);
    for (double& element : output) element /= total;
    return output;
  }

  double Weight(Vector own, int32_t position) const {
    const double product = std::inner_product(own.begin(), own.end(), key(position).begin(), 0.0);
    return std::exp(product / std::sqrt(static_cast<double>(own.size())));
  }

  int32_t group;
  std::function<Vector(int32_t position, int32_t member)> query;
  std::function<Vector(int32_t position)> key;
  std::function<Vector(int32_t position)> value;
};

}  // namespace sfi
