#include "worker/kv/kv_cache.h"

#include <gtest/gtest.h>

#include <numeric>

namespace sfi {
namespace {

using Ints = std::vector<int32_t>;

Ints Text(int32_t pages, int32_t first = 0) {
  Ints tokens(static_cast<size_t>(pages) * kPageTokens);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// Returns the pages, still referenced.
Ints Write(KvCache& cache, const Ints& tokens, std::string_view salt = "") {
  Ints pages;
  for (int32_t i = 0; i < std::ssize(tokens) / kPageTokens; ++i) {
    pages.push_back(cache.Allocate());
    EXPECT_TRUE(cache.Publish(salt, tokens, pages, i));
  }
  return pages;
}

size_t CountHits(KvCache& cache, const Ints& tokens, std::string_view salt = "") {
  const PrefixHit hit = cache.AcquirePrefix(salt, tokens);
  cache.Release(hit);
  return hit.num_pages();
}

TEST(KvCache, HitsEndAtTheFirstDifferentToken) {
  KvCache cache(8);
  Ints tokens = Text(3);
  cache.Release(Write(cache, tokens));
  EXPECT_EQ(CountHits(cache, tokens), 3);
  EXPECT_EQ(CountHits(cache, Ints(tokens.begin(), tokens.end() - 1)), 2);
  EXPECT_EQ(CountHits(cache, Text(2, kPageTokens)), 0) << "the same page after another prefix";
  tokens[2 * kPageTokens - 1] = -1;
  EXPECT_EQ(CountHits(cache, tokens), 1);
}

TEST(KvCache, SaltsKeepPrefixesApart) {
  KvCache cache(8);
  cache.Release(Write(cache, Text(2), "a"));
  EXPECT_EQ(CountHits(cache, Text(2), "a"), 2);
  EXPECT_EQ(CountHits(cache, Text(2), "b"), 0);
  EXPECT_EQ(CountHits(cache, Text(2)), 0);
}

TEST(KvCache, GivesFreePagesFirstThenTheLeavesOfTheLeastRecentlyUsedPrefix) {
  KvCache cache(7);
  const Ints recent = Write(cache, Text(3));
  const Ints stale = Write(cache, Text(3, 100));
  cache.Release(stale);
  cache.Release(recent);
  EXPECT_EQ(CountHits(cache, Text(3, 100)), 3) << "a look that is not followed by a use changes no order";
  EXPECT_EQ(cache.referenced(), 0);
  for (const int32_t expected : {6, stale[2], stale[1], stale[0], recent[2]}) EXPECT_EQ(cache.Allocate(), expected);
  EXPECT_EQ(CountHits(cache, Text(3)), 2);
  EXPECT_EQ(CountHits(cache, Text(3, 100)), 0);
}

TEST(KvCache, WhatQueuedRequestsAwaitGoesLastAndTheLatestArrivalsFirst) {
  KvCache cache(8);
  for (const int32_t first : {0, 100, 200, 300}) cache.Release(Write(cache, Text(2, first)));
  for (const int32_t arrival : {0, 1, 2}) cache.Await(arrival, "", Text(3, 100 * arrival));
  cache.StopAwaiting(1);
  for (int32_t i = 0; i < 5; ++i) cache.Allocate();
  const auto hits = [&](int32_t first) { return CountHits(cache, Text(2, first)); };
  EXPECT_EQ((std::vector{hits(0), hits(100), hits(200), hits(300)}), (std::vector<size_t>{2, 0, 1, 0}));
}

TEST(KvCache, AHitIsPinnedUntilItsLastHolderReleasesIt) {
  KvCache cache(3);
  const Ints written = Write(cache, Text(2));
  const Ints hit = cache.AcquirePrefix("", Text(2)).pages;
  EXPECT_EQ(hit, written);
  cache.Release(written);
  EXPECT_EQ(cache.available(), 1);
  cache.Release(hit);
  EXPECT_EQ(cache.available(), 3);
}

TEST(KvCache, ATwinReplacesAnIdlePageAndKeepsItsDescendants) {
  KvCache cache(3);
  const Ints first = Write(cache, Text(2));
  const Ints twin = {cache.Allocate()};
  EXPECT_FALSE(cache.Publish("", Text(2), twin, 0));
  cache.Release(first);
  EXPECT_TRUE(cache.Publish("", Text(2), twin, 0));
  EXPECT_EQ(cache.Allocate(), first[0]);
  EXPECT_EQ(cache.AcquirePrefix("", Text(2)).pages, (Ints{twin[0], first[1]}));
}

TEST(KvCache, EvictedPagesMoveToTheHostAndComeBack) {
  using enum Store;
  KvCache cache(/*pages=*/3, /*host_pages=*/1);
  const Ints pages = Write(cache, Text(3));
  cache.Release(pages);
  cache.Release(Ints{cache.Allocate(), cache.Allocate()});
  EXPECT_EQ(cache.transfers().Take(), (std::vector<BlockCopy>{{{kDevicePages, pages[2]}, {kHostPages, 0}},
                                                              {{kDevicePages, pages[1]}, {kHostPages, 0}}}));
  const PrefixHit hit = cache.AcquirePrefix("", Text(3));
  EXPECT_EQ(hit.num_pages(), 2) << "the full host tier has dropped the leaf";
  const Ints restored = cache.Restore(hit, /*slot=*/0);
  EXPECT_EQ(cache.transfers().Take(), (std::vector<BlockCopy>{{{kHostPages, 0}, {kDevicePages, restored.at(1)}}}));
  EXPECT_EQ(cache.AcquirePrefix("", Text(3)).pages, restored);
}

TEST(KvCache, TheReserveIsEvictedAheadAndLeftToDecodeRows) {
  KvCache cache(/*pages=*/6, /*host_pages=*/6);
  const Ints pages = Write(cache, Text(6));
  cache.Release(pages);
  cache.FillReserve(2);
  EXPECT_EQ(cache.available(), 6);
  EXPECT_FALSE(cache.ReserveCovers(1));
  cache.transfers().SetFinished(2);
  const Ints prompt = {cache.AllocateForPrefill(), cache.AllocateForPrefill()};
  EXPECT_EQ(cache.transfers().AwaitedBy(prompt), 4);
  EXPECT_TRUE(cache.ReserveCovers(2) && !cache.ReserveCovers(3));
  EXPECT_EQ(cache.transfers().AwaitedBy(Ints{cache.Allocate(), cache.Allocate()}), 0);
}

TEST(KvCache, WithStateOutsideThePagesAHitEndsAtASnapshot) {
  KvCache cache(/*pages=*/3, /*host_pages=*/0, /*snapshots=*/1);
  const Ints pages = Write(cache, Text(3));
  EXPECT_EQ(CountHits(cache, Text(3)), 0);
  for (const int32_t last : {1, 0}) {
    const int32_t snapshot = cache.SaveState(/*slot=*/0).value();
    EXPECT_FALSE(cache.SaveState(/*slot=*/1));
    cache.ReleaseSnapshot(snapshot, pages[last]);
    EXPECT_EQ(CountHits(cache, Text(3)), last + 1);
  }
}

}  // namespace
}  // namespace sfi
