#include "wire/channel.h"

#include <gtest/gtest.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <future>
#include <limits>
#include <string>

#include "base/check.h"
#include "wire/codec.h"

namespace sfi::wire {
namespace {

using std::string_literals::operator""s;  // NOLINT(misc-unused-using-decls): it overlooks literals

std::array<int, 2> SocketPair() {
  std::array<int, 2> sockets{};
  SFI_CHECK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets.data()) == 0);
  return sockets;
}

class ChannelTest : public ::testing::Test {
 protected:
  void ExpectRoundTrip(const ToWorker& message) { Check(server_, worker_, message); }
  void ExpectRoundTrip(const FromWorker& message) { Check(worker_, server_, message); }

  template <typename Sender, typename Receiver, typename Message>
  static void Check(Sender& sender, Receiver& receiver, const Message& message) {
    auto sent = std::async(std::launch::async, [&] { return sender.Send(message); });
    const absl::StatusOr<Message> received = receiver.Receive();
    EXPECT_EQ(sent.get(), absl::OkStatus());
    ASSERT_EQ(received.status(), absl::OkStatus());
    EXPECT_TRUE(*received == message);
  }

  void SendRawToWorker(uint32_t length, const std::string& bytes) {
    ASSERT_EQ(write(sockets_[0], &length, sizeof(length)), sizeof(length));
    ASSERT_EQ(write(sockets_[0], bytes.data(), bytes.size()), bytes.size());
  }

  std::array<int, 2> sockets_ = SocketPair();
  ServerChannel server_{sockets_[0]};
  WorkerChannel worker_{sockets_[1]};
};

TEST_F(ChannelTest, CarriesEveryFieldOfTheHandshake) {
  for (const Device device : {Device::kAuto, Device::kCuda, Device::kCpu}) {
    ExpectRoundTrip(WorkerOptions{"/m \xff", "{}",  true,     device,       2,  3,   4,    -1,
                                  6,         7,     0.5F,     KvType::kFp8, 8,  9,   true, false,
                                  false,     false, {10, 11}, {"", "\xc3"}, 12, true});
    ExpectRoundTrip(
        WorkerLimits{device, "card", 1, 2, 3, 4, 5, 6LL << 32, 7LL << 32, 8LL << 32, 9LL << 32, 4.36e12, 10});
  }
  for (bool WorkerOptions::*flag : {&WorkerOptions::dummy_weights, &WorkerOptions::prefix_caching,
                                    &WorkerOptions::cuda_graphs, &WorkerOptions::overlap_selection}) {
    WorkerOptions options;
    options.*flag = !(options.*flag);
    ExpectRoundTrip(options);
  }
  ExpectRoundTrip(LoadProgress{1LL << 40, 1LL << 41});
  ExpectRoundTrip(StartFailure{absl::NotFoundError("no file \xc3")});
}

TEST_F(ChannelTest, CarriesEveryFieldOfCommands) {
  const SamplingParams sampling{0.0F, 2, 0.3F, 0.4F, 1.5F, -0.6F, 0.7F, 8, 9, UINT64_MAX, 0.9F};
  const Policy policy{false, false, true, false, 0, 2, 3, 5, 6, kNever, 7, 0.1F, 0.2F, 0.3F, 0.4F, Allocation::kPyramid,
                      8,     4,     true, 0.5F,  9, 10};
  const TokenRequest request{UINT64_MAX - 1,
                             {1, 2},
                             {3},
                             4,
                             {5, 6},
                             sampling,
                             {{7, -8.5F}},
                             policy,
                             -9,
                             "a\0\xff"s,
                             true,
                             {"{}", true, "regex"},
                             10ULL << 40U,
                             {{0.5F, true}, {2, false}}};
  TokenRequest paper;
  paper.policy = kPaperPolicy;
  ExpectRoundTrip(Commands{{request, paper, TokenRequest()}, {12, 1ULL << 63U}});
  ExpectRoundTrip(Commands());
}

TEST_F(ChannelTest, CarriesEveryFieldOfAReport) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  StepReport report{{RequestUpdate()}, {1, 2, 3, 4LL << 32}, 5, 6, 7LL << 40};
  std::vector<OutputToken> tokens;
  for (const StepKind kind :
       {StepKind::kPrefill, StepKind::kFast, StepKind::kVerified, StepKind::kDense, StepKind::kRefreshFirst,
        StepKind::kRefreshBoundary, StepKind::kRefreshMaxGap, StepKind::kRefreshVerify}) {
    tokens.push_back(
        {1, 2, -0.5F, kind, 3, 4, {{5, -1.5F}, {6, -kInfinity}}, {0.25F, -7.0F}, 0.0F, 7, 8, 9, {{0.5F, true}}});
  }
  tokens.back().coverage = 0.75F;
  tokens.emplace_back();
  for (const FinishReason finish : {FinishReason::kStop, FinishReason::kLength, FinishReason::kCancelled}) {
    report.updates.push_back({1ULL << 40U, 0, 0, tokens, finish, absl::OkStatus()});
  }
  report.updates.push_back({9, 32, 16, {}, FinishReason::kError, absl::InternalError("why")});
  ExpectRoundTrip(report);
  ExpectRoundTrip(StepReport());
}

TEST_F(ChannelTest, CarriesAMessageFarLargerThanTheSocketBuffer) {
  Commands commands;
  commands.add.emplace_back().prompt.assign(2'000'000, 150'000);
  ExpectRoundTrip(commands);
}

TEST_F(ChannelTest, DeliversWhatWasSentBeforeTheEndAndThenIsUnavailable) {
  ASSERT_TRUE(worker_.Send(StartFailure{absl::NotFoundError("")}).ok());
  worker_.Shutdown();
  EXPECT_TRUE(server_.Receive().ok());
  EXPECT_TRUE(absl::IsUnavailable(server_.Receive().status()));
  EXPECT_TRUE(absl::IsUnavailable(server_.Send(Commands()))) << "and no SIGPIPE";
}

TEST_F(ChannelTest, ShutdownWakesBlockedCalls) {
  Commands large;
  large.cancel.assign(4'000'000, 1);
  auto sent = std::async(std::launch::async, [&] { return server_.Send(large); });
  auto received = std::async(std::launch::async, [&] { return server_.Receive().status(); });
  server_.Shutdown();
  EXPECT_TRUE(absl::IsUnavailable(sent.get()));
  EXPECT_TRUE(absl::IsUnavailable(received.get()));
}

TEST_F(ChannelTest, BytesThatAreNoMessageAreDataLoss) {
  std::string whole;
  Encode(ToWorker(Commands{{{.prompt = {1, 2}, .cache_salt = "salt"}}, {3}}), whole);
  const std::string huge_length(sizeof(size_t), '\x7f');
  std::vector<std::string> broken = {"\xff", whole + "x", "\0"s + huge_length, "\1" + huge_length};
  for (size_t size = 0; size < whole.size(); ++size) broken.push_back(whole.substr(0, size));
  for (const std::string& bytes : broken) {
    SendRawToWorker(bytes.size(), bytes);
    EXPECT_TRUE(absl::IsDataLoss(worker_.Receive().status()));
  }
  SendRawToWorker(UINT32_MAX, "");
  EXPECT_TRUE(absl::IsDataLoss(worker_.Receive().status()));
}

TEST_F(ChannelTest, APeerThatDiesInsideAMessageIsUnavailable) {
  SendRawToWorker(INT32_MAX, "abc");
  server_.Shutdown();
  EXPECT_TRUE(absl::IsUnavailable(worker_.Receive().status()));
}

}  // namespace
}  // namespace sfi::wire
