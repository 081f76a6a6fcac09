#include "kernels/cuda/routing.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "tests/cuda/gpu_test.h"
#include "worker/cuda/device_state.h"

namespace sfi::cuda {
namespace {

struct RoutingCase {
  int32_t tokens, live_tokens, experts, per_token;
  RouterRule rule;
  SharedChoice shared = SharedChoice::kNone;
  bool biases_softmax = false;
};

struct Expectation {
  std::vector<int32_t> ranking;
  std::vector<double> weights;  // by expert
};

Expectation Expect(std::span<const float> logits, std::span<const float> bias, int32_t per_token,
                   const RouterRule& rule) {
  const bool sigmoid = rule.scoring == RouterScoring::kSigmoid;
  std::vector<double> weights;
  std::vector<double> scores;
  for (size_t i = 0; i < logits.size(); ++i) {
    weights.push_back(sigmoid ? 1 / (1 + std::exp(-double{logits[i]})) : std::exp(double{logits[i]} + bias[i]));
    scores.push_back(weights[i] + (sigmoid ? bias[i] : 0));
  }
  const size_t size = logits.size() / rule.groups;
  std::vector<std::pair<double, size_t>> groups;
  for (size_t first = 0; rule.groups > 1 && first < scores.size(); first += size) {
    std::array<double, 2> best{};
    std::ranges::partial_sort_copy(std::span(scores).subspan(first, size), best, std::greater());
    groups.emplace_back(-best[0] - best[1], first);
  }
  std::ranges::sort(groups);
  for (size_t i = rule.kept_groups; i < groups.size(); ++i) std::fill_n(&scores[groups[i].second], size, -INFINITY);

  std::vector<int32_t> ranking(logits.size());
  std::iota(ranking.begin(), ranking.end(), 0);
  std::ranges::stable_sort(ranking, {}, [&scores](int32_t expert) { return -scores[expert]; });
  double total = 0;
  for (const int32_t expert : std::span(ranking).first(rule.normalise ? per_token : ranking.size()))
    total += weights[expert];
  for (double& weight : weights) weight *= rule.scale / (sigmoid && !rule.normalise ? 1 : total);
  return {ranking, weights};
}

class RoutingTest : public GpuTest, public testing::WithParamInterface<RoutingCase> {};

TEST_P(RoutingTest, EachLiveTokenGetsARowOfEachOfItsBestExperts) {
  const auto [tokens, live, experts, per_token, rule, shared, biases_softmax] = GetParam();
  DeviceArena memory;
  const ExpertConfig config{
      .count = experts, .per_token = per_token, .shared_size = shared != SharedChoice::kNone ? 8 : 0};
  const RoutingScratch scratch = AllocateMixture({.experts = config}, tokens, memory).routing;
  const bool has_bias = biases_softmax || rule.scoring == RouterScoring::kSigmoid;
  std::vector<float> bias(experts);
  for (float& value : bias) value = has_bias ? std::uniform_real_distribution<float>(-0.3F, 0.3F)(random_) : 0;
  const StepHeader* header = memory.Copy<StepHeader>(std::vector<StepHeader>{{.num_decode_tokens = live}});
  const float* own_bias = has_bias ? memory.Copy<float>(bias) : nullptr;
  const Routing routing{scratch, experts, per_token, rule, own_bias, 8, tokens, live < tokens ? header : nullptr,
                        shared};
  std::vector<float> logits(size_t{1} * tokens * routing.Logits());
  for (float& logit : logits) logit = static_cast<float>(random_() % 41) / 8 - 3;  // with many ties
  Upload(scratch.logits, logits);
  RouteTokens(routing, nullptr, nullptr);
  const TileList list = RouteTokens(routing, nullptr, nullptr);  // with what the first left behind

  const int32_t num_tiles = Download(list.count, 1)[0];
  ASSERT_LE(num_tiles, list.capacity);
  ASSERT_LE(list.capacity, RoutingScratch::MaxTiles(int64_t{tokens} * routing.Choices(), routing.Groups()));
  std::vector<int32_t> row_experts;
  for (const TokenTile& tile : Download(list.tiles, num_tiles)) {
    ASSERT_EQ(tile.first, std::ssize(row_experts));
    ASSERT_TRUE(tile.count > 0 && tile.count <= static_cast<int32_t>(list.size));
    row_experts.insert(row_experts.end(), tile.count, tile.group);
  }
  ASSERT_EQ(std::ssize(row_experts), live * routing.Choices());
  const std::vector<int32_t> row_tokens = Download(scratch.row_tokens, row_experts.size());
  const std::vector<ExpertChoice> choices = Download(scratch.choices, row_experts.size());
  for (int32_t token = 0; token < live; ++token) {
    const std::span own = std::span(logits).subspan(size_t{1} * token * routing.Logits(), routing.Logits());
    auto [ranking, weights] = Expect(own.first(experts), bias, per_token, rule);
    ranking.insert(ranking.begin() + per_token, experts);  // the shared one
    weights.push_back(shared == SharedChoice::kGated ? 1 / (1 + std::exp(-double{own[experts]})) : 1);
    for (int32_t place = 0; place < routing.Choices(); ++place) {
      const ExpertChoice& choice = choices[token * routing.Choices() + place];
      ASSERT_EQ(choice.expert, ranking[place]);
      ASSERT_NEAR(choice.weight, weights[choice.expert], 1e-5);
      ASSERT_EQ(row_experts.at(choice.row), choice.expert);
      ASSERT_EQ(row_tokens.at(choice.row), token);
    }
  }
}

constexpr RouterRule kNormalised{.normalise = true};
constexpr auto kSigmoid = RouterScoring::kSigmoid;

INSTANTIATE_TEST_SUITE_P(Awkward, RoutingTest,
                         testing::Values(RoutingCase{1, 1, 128, 8, kNormalised}, RoutingCase{16, 13, 6, 6, {}},
                                         RoutingCase{48, 33, 128, 8, kNormalised},
                                         RoutingCase{700, 700, 37, 3, kNormalised}, RoutingCase{1000, 1000, 5, 2, {}},
                                         RoutingCase{20, 20, 1100, 40, kNormalised},
                                         RoutingCase{5, 3, 160, 8, {kSigmoid, true, 2.5F}},
                                         RoutingCase{40, 40, 256, 8, {kSigmoid, true, 2.5F, 8, 4}},
                                         RoutingCase{33, 33, 64, 6, {kSigmoid, false, 1, 32, 3}},
                                         RoutingCase{7, 7, 32, 4, kNormalised, SharedChoice::kNone, true},
                                         RoutingCase{19, 18, 300, 4, {}, SharedChoice::kNone, true},
                                         RoutingCase{32, 29, 256, 8, kNormalised, SharedChoice::kGated},
                                         RoutingCase{300, 300, 512, 32, {}, SharedChoice::kGated},
                                         RoutingCase{6, 6, 128, 8, {kSigmoid, true, 2.5F}, SharedChoice::kPlain}),
                         [](const testing::TestParamInfo<RoutingCase>& test) {
                           return std::to_string(test.param.tokens) + "x" + std::to_string(test.param.experts);
                         });

}  // namespace
}  // namespace sfi::cuda
