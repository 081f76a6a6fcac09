// What the prefix cache keeps when conversations outgrow it.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <vector>

#include "tests/sched/harness.h"

namespace sfi::testing {
namespace {

using ::testing::AllOf;
using ::testing::Ge;
using ::testing::Le;

constexpr int32_t kSessionPages = 20;
constexpr int32_t kCapacity = 16 * kSessionPages;

// Each session's turns have one prompt, so all but its last page could be cached.
class Sessions {
 public:
  explicit Sessions(int32_t host_pages = 0) : run_(Options(host_pages)) {}

  explicit Sessions(const SchedulerOptions& options) : run_(options) {}

  // Returns the request's id.
  RequestId Send(uint64_t session) {
    run_.Add(MakeRequest(++sent_, kSessionPages * kPageTokens - 1, /*max_tokens=*/1, session));
    return sent_;
  }
  void Take(uint64_t session) {
    Send(session);
    run_.Drain();
  }
  double HitRateAfter(RequestId id) const {
    double cached = 0;
    for (RequestId later = id + 1; later <= sent_; ++later) cached += run_[later].cached_tokens.value_or(0);
    return cached / static_cast<double>((sent_ - id) * (kSessionPages - 2) * kPageTokens);
  }
  RequestId sent() const { return sent_; }
  Harness& run() { return run_; }

 private:
  static SchedulerOptions Options(int32_t host_pages) {
    SchedulerOptions options = OptionsFor(kCapacity - host_pages, /*max_num_seqs=*/2, /*max_num_batched_tokens=*/512);
    options.limits.num_host_pages = host_pages;
    return options;
  }

  Harness run_;
  RequestId sent_ = 0;
};

// A session caches all but its last page.
constexpr uint64_t kTooMany = kCapacity * 5 / 4 / (kSessionPages - 1);

TEST(Eviction, SessionsThatTakeTurnsKeepMostOfTheirPages) {
  for (const int32_t host_pages : {0, kCapacity * 3 / 4}) {
    Sessions sessions(host_pages);
    for (uint64_t turn = 0; turn < 10 * kTooMany; ++turn) sessions.Take(turn % kTooMany);
    EXPECT_GT(sessions.HitRateAfter(kTooMany), 0.6) << host_pages << " host pages";
  }
}

TEST(Eviction, SessionsThatTakeTurnsKeepMostOfTheirSnapshots) {
  SchedulerOptions options = OptionsFor(8 * kCapacity, /*max_num_seqs=*/2, /*max_num_batched_tokens=*/512);
  options.limits.num_snapshots = kTooMany * 4 / 5;
  Sessions sessions(options);
  for (uint64_t turn = 0; turn < 10 * kTooMany; ++turn) sessions.Take(turn % kTooMany);
  EXPECT_GT(sessions.HitRateAfter(kTooMany), 0.6);
}

TEST(Eviction, SessionsThatWaitInTheQueueKeepMostOfTheirPages) {
  Sessions sessions(kCapacity / 2);
  std::vector<RequestId> latest(kTooMany);
  for (uint64_t session = 0; session < kTooMany; ++session) latest[session] = sessions.Send(session);
  while (sessions.sent() < 10 * kTooMany) {
    sessions.run().Step();
    for (uint64_t session = 0; session < kTooMany; ++session) {
      if (sessions.run()[latest[session]].finish) latest[session] = sessions.Send(session);
    }
  }
  sessions.run().Drain();
  EXPECT_GT(sessions.HitRateAfter(kTooMany), 0.6);
}

TEST(Eviction, SessionsThatHaveEndedMakeWayForNewOnes) {
  Sessions sessions;
  for (uint64_t turn = 0; turn < 10 * kTooMany; ++turn) sessions.Take(turn % kTooMany);
  constexpr uint64_t kFew = 12;
  for (uint64_t turn = 0; turn < 5 * kFew; ++turn) sessions.Take(100 + turn % kFew);
  const RequestId settled = sessions.sent();
  for (uint64_t turn = 0; turn < 2 * kFew; ++turn) sessions.Take(100 + turn % kFew);
  EXPECT_EQ(sessions.HitRateAfter(settled), 1);
}

TEST(Eviction, IfNothingHasReturnedTheOldestGoes) {
  Sessions sessions;
  for (uint64_t session = 0; session < 100; ++session) sessions.Take(session);
  for (uint64_t session = 99; session >= 90; --session) sessions.Take(session);
  EXPECT_EQ(sessions.HitRateAfter(100), 1);
}

TEST(Eviction, PromptsThatNeverReturnDoNotPushSessionsOut) {
  Sessions sessions;
  constexpr uint64_t kFew = 10;
  RequestId settled = 0;
  for (uint64_t turn = 0; turn < 12 * kFew; ++turn) {
    if (turn == 6 * kFew) settled = sessions.sent();
    sessions.Take(turn % kFew);
    sessions.Take(1000 + turn);
  }
  EXPECT_GT(sessions.HitRateAfter(settled), 0.9 / 2);
}

// How many of 20 cached turns begin before a cold prompt that came first.
int64_t TurnsThatPass(int32_t num_pages, int32_t their_priority) {
  constexpr RequestId kCold = 2;
  Harness run(OptionsFor(num_pages, /*max_num_seqs=*/32, /*max_num_batched_tokens=*/64));
  run.Add(MakeRequest(1, /*prompt_length=*/320, /*max_tokens=*/1, /*text=*/1));
  run.Drain();
  run.Add(MakeRequest(kCold, /*prompt_length=*/640, /*max_tokens=*/1, /*text=*/2));
  for (RequestId id = 3; id < 23; ++id) {
    TokenRequest turn = MakeRequest(id, /*prompt_length=*/400, /*max_tokens=*/1, /*text=*/1);
    turn.prompt[320] = static_cast<int32_t>(id);  // what follows the cached prefix is its own
    turn.priority = their_priority;
    run.Add(turn);
  }
  int64_t begun = 0;
  for (; !run[kCold].cached_tokens; run.Step()) {
    begun = std::ranges::count_if(run.transcripts(),
                                  [](const auto& t) { return t.first > kCold && t.second.cached_tokens; });
  }
  run.Drain();
  return begun;
}

TEST(Admission, AFewCachedTurnsPassAColdPromptIfTheyLeaveItRoom) {
  EXPECT_THAT(TurnsThatPass(/*num_pages=*/1000, /*their_priority=*/0), AllOf(Ge(6), Le(8)));
  EXPECT_EQ(TurnsThatPass(/*num_pages=*/60, /*their_priority=*/0), 0);
  EXPECT_EQ(TurnsThatPass(/*num_pages=*/1000, /*their_priority=*/1), 0);
}

TEST(Admission, ALateRequestStillWaitsForAPrefixThatIsBeingComputed) {
  Harness run(OptionsFor(/*num_pages=*/1000, /*max_num_seqs=*/8, /*max_num_batched_tokens=*/64));
  for (const RequestId id : {1, 2}) run.Add(MakeRequest(id, /*prompt_length=*/4000, /*max_tokens=*/1, /*text=*/1));
  for (int step = 0; step < 55; ++step) run.Step();
  run.Add(MakeRequest(3, /*prompt_length=*/3700, /*max_tokens=*/1, /*text=*/1));
  run.Drain();
  EXPECT_GE(run[3].cached_tokens, 3700 - 2 * kPageTokens);
}

TEST(Admission, ChoicesWaitForTheSnapshotOfTheirCommonPrompt) {
  SchedulerOptions options = OptionsFor(200);
  options.limits.num_snapshots = 2;
  Harness run(options);
  for (const RequestId id : {1, 2, 3}) run.Add(MakeRequest(id, 20 * kPageTokens, 5, /*text=*/1));
  run.Drain();
  for (const RequestId id : {2, 3}) EXPECT_EQ(run[id].cached_tokens, 19 * kPageTokens);
}

TEST(Admission, ATurnIsCachedThoughAnotherRequestUsesItsFirstPages) {
  SchedulerOptions options = OptionsFor(400);
  options.limits.num_snapshots = 8;
  Harness run(options);
  for (const RequestId id : {1, 2, 3}) {
    TokenRequest request = MakeRequest(id, (id == 3 ? 45 : 40) * kPageTokens, id == 1 ? 300 : 1, /*text=*/1);
    if (id == 1) ++request.prompt[4 * kPageTokens];
    run.Add(request);
    while (run[id].tokens.empty()) run.Step();
  }
  EXPECT_LT(run[1].tokens.size(), 300U);
  EXPECT_EQ(run[3].cached_tokens, 39 * kPageTokens);
  run.Drain();
}

TEST(Admission, EachConversationNeedsOnlyOneSnapshot) {
  constexpr int32_t kConversations = 4;
  SchedulerOptions options = OptionsFor(400);
  options.limits.num_snapshots = kConversations;
  Harness run(options);
  for (int32_t turn = 0; turn < 3 * kConversations; ++turn) {
    const int32_t round = turn / kConversations;
    run.Add(MakeRequest(turn + 1, (round + 1) * 10 * kPageTokens, 1, /*text=*/turn % kConversations));
    run.Drain();
    EXPECT_EQ(run[turn + 1].cached_tokens, std::max(round * 10 - 1, 0) * kPageTokens) << turn;
  }
}

TEST(Admission, APauseForASnapshotLeavesTheStepToOtherPrompts) {
  SchedulerOptions options = OptionsFor(400);
  options.limits.num_snapshots = 8;
  options.limits.max_num_batched_tokens = 256;
  Harness run(options);
  for (const RequestId id : {1, 2, 3}) run.Add(MakeRequest(id, 40, 20, /*text=*/id));
  while (run[1].tokens.empty()) run.Step();
  EXPECT_EQ(run[3].tokens.size(), run[1].tokens.size());
  run.Drain();
}

TEST(Admission, ASharedPrefixGetsASnapshotWhileItsPagesAreInUse) {
  SchedulerOptions options = OptionsFor(400);
  options.limits.num_snapshots = 8;
  Harness run(options);
  const auto add = [&run](RequestId id, int32_t max_tokens) {
    TokenRequest request = MakeRequest(id, 40 * kPageTokens, max_tokens, /*text=*/1);
    request.prompt[30 * kPageTokens] += static_cast<int32_t>(id);
    run.Add(request);
    while (run[id].tokens.empty()) run.Step();
  };
  add(1, 300);
  add(2, 1);
  add(3, 1);
  EXPECT_LT(run[1].tokens.size(), 300U);
  EXPECT_EQ(run[2].cached_tokens, 0);
  EXPECT_EQ(run[3].cached_tokens, 30 * kPageTokens);
  run.Drain();
}

}  // namespace
}  // namespace sfi::testing
