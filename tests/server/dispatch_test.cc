#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "server/dispatch/admission.h"
#include "server/dispatch/prefix_memory.h"
#include "server/dispatch/worker_choice.h"

namespace sfi {
namespace {

TEST(Admission, AdmitsOnlyWhileOpenAndNotFull) {
  Admission admission;
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit().status()));
  admission.Open(/*running=*/1, /*queue_depth=*/1);
  auto first = admission.Admit();
  const auto second = admission.Admit();
  ASSERT_TRUE(first.ok() && second.ok());
  EXPECT_TRUE(absl::IsResourceExhausted(admission.Admit().status()));
  EXPECT_EQ(admission.admitted(), 2);

  first->reset();
  EXPECT_TRUE(admission.Admit().ok());
  admission.Close();
  EXPECT_TRUE(absl::IsUnavailable(admission.Admit().status()));
  EXPECT_EQ(admission.admitted(), 1);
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
