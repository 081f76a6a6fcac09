#pragma once

#include <gtest/gtest.h>

#include <memory>
#include <ostream>
#include <string>
#include <tuple>
#include <vector>

#include "tests/executor/driver.h"

// The fixture of the contract suite, which runs on every executor.
namespace sfi {

inline constexpr QuantScheme kFp8Blocks{QuantFormat::kFp8};
inline constexpr QuantScheme kInt4Groups{QuantFormat::kAwq, 1, 128};
inline constexpr QuantScheme kMxfp4Groups{QuantFormat::kMxfp4, 1, 32};

struct ModelShape {
  std::string name;
  int32_t heads = 0;
  int32_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t hidden_size = 128;
  int32_t mlp_width = 192;  // on a GPU, only rows of a multiple of 128 bytes take the fused products
  bool qkv_bias = false;
  bool qk_norm = false;
  int32_t vocab_size = 1009;
  bool twin_logits = false;  // tokens 2i and 2i + 1 always tie
  KvType kv_type = KvType::kBf16;
  bool tied = false;
  int32_t experts = 0;  // of which a token takes two
  QuantScheme weights{};
  bool like_glm = false;      // partial rotary, a sigmoid router with groups, and a shared expert
  bool hybrid = false;        // as Qwen3.5: a recurrent layer before each attention layer, and all its gates
  bool like_gemma = false;    // a window layer before each full one, sandwich norms and GELU
  bool like_gemma4 = false;   // also smaller heads in window layers, norms of values and branches, and capped logits
  bool like_gpt_oss = false;  // windows too, with sinks, biases and clamped experts
  int32_t shared_widths = 1;  // of a shared expert, in routed ones; a GPU holds it with them only if it is 1
  int32_t ranks = 1;
  int32_t layers = 2;  // unless its family has layers of several kinds
};

using Target = std::tuple<Device, ModelShape>;

inline void PrintTo(const ModelShape& shape, std::ostream* out) { *out << shape.name; }
inline void PrintTo(Device device, std::ostream* out) { *out << (device == Device::kCuda ? "cuda" : "cpu"); }
std::string TargetName(const testing::TestParamInfo<Target>& info);
inline auto OnBothDevices(const std::vector<ModelShape>& shapes) {
  return testing::Combine(testing::Values(Device::kCpu, Device::kCuda), testing::ValuesIn(shapes));
}

// Heads of every size, and groups of 1, 3, 4, 7, 8 and 20.
std::vector<ModelShape> AttentionShapes();
// Heads of every size, over an FP8 pool.
std::vector<ModelShape> Fp8Shapes();

inline constexpr int32_t kPoisonToken = 1;  // its embedding is NaN, unless that is tied
inline constexpr int32_t kTestContext = 4096;
constexpr bool IsBoundaryToken(int32_t token) { return token % 11 == 0; }

// Small enough that a context of a few hundred tokens is sparse.
inline constexpr Policy kSmallFast{
    .selected = 90, .recent = 32, .echo_pages = 4, .min_gap = 5, .max_gap = 12, .reach = 8};
inline constexpr Policy kSmallPaper{.anchored = false,
                                    .summary = false,
                                    .selected = 107,
                                    .recent = 24,
                                    .echo_pages = 0,
                                    .min_gap = 0,
                                    .max_gap = 9,
                                    .reach = 0,
                                    .exclusivity = 0.35F,
                                    .memory = 0};
// Its packed tokens fill their pages, so the summary has one to itself.
inline constexpr Policy kSummarising{
    .selected = 92, .recent = 32, .echo_pages = 4, .min_gap = 5, .max_gap = 12, .reach = 8};
constexpr Policy WithAllocation(Policy policy, Allocation allocation) {
  policy.allocation = allocation;
  return policy;
}
inline constexpr Policy kSmallAdaptive = WithAllocation(kSmallFast, Allocation::kAdaptive);
inline constexpr Policy kSmallPyramid = WithAllocation(kSmallFast, Allocation::kPyramid);
// Rounding cannot change what this reads. Its sink ends inside a page, so echo pages are masked wholly and in part.
inline constexpr Policy kSinkAndEcho{
    .summary = false, .sink = 41, .selected = 0, .recent = 16, .echo_pages = 3, .min_gap = 5, .max_gap = 12};

// A job with forced tokens only. Its text repeats parts of itself, so that echo pages are found.
Job ForcedJob(int32_t prompt_length, int32_t num_tokens, const Policy& policy, uint32_t seed);

// For each token, the size of the difference in logits over the size of the expected ones. In ascending order.
std::vector<double> SortedErrors(const Outcome& actual, const Outcome& expected);
double MedianError(const Outcome& actual, const Outcome& expected);

// A random model with two attention layers, in which attention is peaked and weighs as much as the token itself, so
// that reading one wrong page shows in the logits.
class ExecutorTest : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override;

  // A new executor with `options_`.
  std::unique_ptr<Executor> Create();

  // The steps must be the same, and the logits within what the activations' rounding explains.
  void ExpectSame(const Job& job, const Outcome& actual, const Outcome& expected) const;
  // Compares each job's outcome with what it gives alone, unchunked, one step at a time.
  void ExpectSameAsAlone(Executor& executor, std::span<const Job> jobs, std::span<const Outcome> outcomes) const;

  // Gives a random tensor values of its own, which a test may change.
  std::span<uint16_t> Materialise(WeightTensor& tensor, float scale);

  WorkerOptions options_;
  ModelConfig config_;
  ModelWeights weights_;

 private:
  std::vector<std::vector<uint16_t>> storage_;
};

}  // namespace sfi
