#include "kernels/cpu/echo.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "kernels/common/echo.h"

namespace sfi {
namespace {

// The ends of the occurrences in `earlier` of the phrase that ends `tokens`, the latest first. None if it is not rare.
std::vector<int32_t> RareOccurrences(std::span<const int32_t> tokens, std::span<const int32_t> earlier) {
  std::vector<int32_t> ends;
  if (std::ssize(tokens) < kPhraseTokens) return ends;
  const std::span<const int32_t> phrase = tokens.last(kPhraseTokens);
  for (auto from = earlier.begin();
       (from = std::search(from, earlier.end(), phrase.begin(), phrase.end())) != earlier.end(); ++from) {
    if (std::ssize(ends) == kRareOccurrences) return {};
    ends.insert(ends.begin(), static_cast<int32_t>(from - earlier.begin()) + kPhraseTokens - 1);
  }
  return ends;
}

// The ends of the `count` longest matches of the end of `tokens`, with ties to the latest.
std::vector<int32_t> BestMatches(std::span<const int32_t> tokens, int32_t limit, int32_t count) {
  std::vector<std::pair<int32_t, int32_t>> matches;  // length, end
  const size_t last = tokens.size() - 1;
  for (int32_t end = 0; end < limit; ++end) {
    int32_t length = 0;
    while (length < Min(kMaxEchoMatch, end + 1) && tokens[end - length] == tokens[last - length]) ++length;
    if (length > 0) matches.emplace_back(length, end);
  }
  const auto best = std::span(matches).first(Min<size_t>(count, matches.size()));
  std::ranges::partial_sort(matches, matches.begin() + std::ssize(best), std::greater());
  std::vector<int32_t> ends;
  for (const auto& [length, end] : best) ends.push_back(end);
  return ends;
}

}  // namespace

std::vector<int32_t> FindEchoPages(std::span<const int32_t> tokens, int32_t limit, const Policy& policy,
                                   int32_t row_tokens) {
  std::vector<int32_t> pages;
  if (policy.echo_pages == 0) return pages;
  const auto take = [&](int32_t position, int32_t most) {
    const int32_t page = position / kPageTokens;
    if (position < 0 || position >= limit || std::ssize(pages) >= most) return;
    if (std::ranges::find(pages, page) == pages.end()) pages.push_back(page);
  };
  for (size_t back = 0; back < Min<size_t>(kTrailTokens, tokens.size()) && std::ssize(pages) < policy.TrailPages();
       ++back) {
    for (const int32_t end : RareOccurrences(tokens.first(tokens.size() - back), tokens.first(limit))) {
      for (int32_t i = 0; i < kPagesPerOccurrence; ++i) take(end + i * kPageTokens, policy.TrailPages());
    }
  }
  for (const int32_t end : BestMatches(tokens, limit, policy.echo_pages)) {
    for (const int32_t position : {end + 1, end - 4, end + 3 + row_tokens}) take(position, policy.echo_pages);
  }
  return pages;
}

}  // namespace sfi
