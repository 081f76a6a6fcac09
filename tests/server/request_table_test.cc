#include "server/pool/request_table.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace sfi {
namespace {

PooledRequest Pooled(RequestId id) {
  return {.id = id, .request = std::make_shared<TokenRequest>(TokenRequest{.id = id}), .tokens = 10};
}

TEST(RequestTable, ARequestCancelledBeforeItIsSentNeverReachesTheWorker) {
  RequestTable table;
  table.Add(Pooled(1));
  EXPECT_TRUE(table.Cancel(1));
  EXPECT_FALSE(table.HasOutgoing());
  EXPECT_EQ(table.tokens(), 0);
}

TEST(RequestTable, ASentRequestIsCancelledOnceAndStaysUntilTheWorkerEndsIt) {
  RequestTable table;
  table.Add(Pooled(1));
  table.Add(Pooled(2));
  EXPECT_EQ(table.TakeOutgoing().add.size(), 2);
  EXPECT_FALSE(table.Cancel(1));
  EXPECT_FALSE(table.Cancel(1));
  EXPECT_EQ(table.TakeOutgoing().cancel, std::vector<RequestId>{1});
  EXPECT_EQ(table.size(), 2);
  EXPECT_TRUE(table.Apply({.id = 1, .finish = FinishReason::kCancelled}));
  EXPECT_FALSE(table.Apply({.id = 1, .finish = FinishReason::kCancelled}));
  EXPECT_EQ(table.tokens(), 10);
}

TEST(RequestTable, OnlyARequestWithoutTokensCanMove) {
  RequestTable table;
  table.Add(Pooled(1));
  table.Add(Pooled(2));
  table.TakeOutgoing();
  table.Apply({.id = 1, .tokens = {OutputToken{}}});
  table.Apply({.id = 2, .cached_tokens = 0});
  EXPECT_EQ(table.tokens(), 21);
  const std::vector<PooledRequest> left = table.TakeAll();
  ASSERT_EQ(left.size(), 2);
  EXPECT_FALSE(left[0].request);
  EXPECT_TRUE(left[1].request);
  EXPECT_EQ(table.tokens(), 0);
}

}  // namespace
}  // namespace sfi
