#include <gtest/gtest.h>

#include <list>
#include <optional>
#include <string>
#include <vector>

#include "server/dispatch/admission.h"
#include "server/dispatch/prefix_memory.h"
#include "server/dispatch/worker_choice.h"

namespace sfi {
namespace {

TEST(Admission, AdmitsOnlyWhileOpenAndNotFull) {
  Admission admission;
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit(1).status()));
  admission.Open(/*running=*/1, /*queue_depth=*/1);
  std::optional first(admission.Admit(1));
  const auto second = admission.Admit(1);
  ASSERT_TRUE(first->ok() && second.ok());
  EXPECT_TRUE(absl::IsResourceExhausted(admission.Admit(1).status()));
  EXPECT_EQ(admission.admitted(), 2);

  first.reset();
  EXPECT_TRUE(admission.Admit(1).ok());
  admission.Close();
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit(1).status()));
  EXPECT_EQ(admission.admitted(), 1);
}

TEST(FairShare, OneClientMayTakeAllAndOthersStillGetTheirShares) {
  FairShare share(12);
  std::list<FairShare::Claim> claims;
  const auto take_all = [&](ClientId client) {
    int64_t taken = 0;
    while (claims.emplace_back(share, client).GrowTo(1)) ++taken;
    return taken;
  };
  EXPECT_EQ(take_all(1), 12);
  EXPECT_EQ(take_all(2), 6);
  EXPECT_EQ(take_all(3), 4);
  EXPECT_EQ(take_all(4), 2) << "twice the capacity is the end";
  EXPECT_EQ(take_all(5), 0);

  claims.remove_if([](const FairShare::Claim& claim) { return claim.client() == 1; });
  EXPECT_EQ(take_all(2), 0) << "what comes free goes to those below their share";
  EXPECT_EQ(take_all(1), 3);
  claims.clear();
  EXPECT_EQ(share.held(), 0);
  EXPECT_EQ(take_all(5), 12);
}

WorkerStanding Standing(WorkerState state, int64_t requests, int64_t tokens) {
  return {.state = state, .requests = requests, .tokens = tokens, .max_requests = 10, .max_tokens = 1000};
}

TEST(ChooseWorker, WeighsRowsAndTokens) {
  EXPECT_EQ(ChooseWorker(std::vector{Standing(WorkerState::kUp, 3, 30), Standing(WorkerState::kUp, 2, 30)}), 1);
  EXPECT_EQ(ChooseWorker(std::vector{Standing(WorkerState::kUp, 1, 900), Standing(WorkerState::kUp, 3, 30)}), 1);
}

TEST(ChooseWorker, WaitsForARestartOnlyIfNoneIsUpAndNeverForAFailingOne) {
  const WorkerStanding failing = Standing(WorkerState::kFailing, 0, 0);
  const WorkerStanding starting = Standing(WorkerState::kStarting, 1, 1);
  EXPECT_EQ(ChooseWorker(std::vector{failing, starting, Standing(WorkerState::kUp, 99, 9999)}), 2);
  EXPECT_EQ(ChooseWorker(std::vector{failing, starting}), 1);
  EXPECT_EQ(ChooseWorker(std::vector{failing}), std::nullopt);
}

TEST(ChooseWorker, FollowsALongPrefixUnlessItsWorkerIsOverloaded) {
  const auto choose = [](int64_t requests, int64_t tokens, int64_t prefix_tokens) {
    std::vector workers = {Standing(WorkerState::kUp, 0, 0), Standing(WorkerState::kUp, requests, tokens)};
    workers[1].prefix_tokens = prefix_tokens;
    return ChooseWorker(workers);
  };
  EXPECT_EQ(choose(0, 0, 10), 1);
  EXPECT_EQ(choose(2, 100, 10), 0);
  EXPECT_EQ(choose(9, 500, 400), 1);
  EXPECT_EQ(choose(10, 500, 400), 0);
  EXPECT_EQ(choose(2, 1000, 400), 0);
}

TEST(PrefixMemory, MatchesUpToADifferenceAndForgetsOldEndsFirst) {
  constexpr int64_t kCapacity = 4 * kPrefixStride;
  std::vector<int32_t> prompt(3 * kPrefixStride + 1, 7);
  const std::vector<uint64_t> first = PrefixHashes("a", prompt);
  PrefixMemory memory;
  memory.Remember(first, kCapacity);
  EXPECT_EQ(memory.MatchingTokens(first), 3 * kPrefixStride);
  EXPECT_EQ(memory.MatchingTokens(PrefixHashes("b", prompt)), 0);
  prompt[kPrefixStride] = 8;
  const std::vector<uint64_t> second = PrefixHashes("a", prompt);
  EXPECT_EQ(memory.MatchingTokens(second), kPrefixStride);

  memory.Remember(second, kCapacity);
  EXPECT_EQ(memory.MatchingTokens(second), 3 * kPrefixStride);
  EXPECT_EQ(memory.MatchingTokens(first), 2 * kPrefixStride);
}

TEST(RestartBackoff, DoublesToALimitAndForgetsAfterASteadyRun) {
  RestartBackoff backoff;
  for (const int expected : {0, 500, 1000, 2000, 4000, 8000, 16000, 30000, 30000}) {
    EXPECT_EQ(backoff.Next(std::chrono::seconds(1)).count(), expected);
  }
  EXPECT_EQ(backoff.Next(std::chrono::hours(1)).count(), 0);
  EXPECT_EQ(backoff.Next({}).count(), 500);
}

}  // namespace
}  // namespace sfi
