#include "tests/executor/executor_test.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <random>

#include "kernels/cpu/bf16.h"
#include "worker/model/rotary.h"

namespace sfi {
namespace {

constexpr double kBf16Step = 0x1p-8;
// A float executor rounds only its KV. One with bf16 activations rounds about 25 times on the way to the logits, which
// adds up to 5 steps, and each of two runs does so in its own way.
constexpr double kFloatTolerance = kBf16Step;
constexpr double kBf16Tolerance = 14 * kBf16Step;
// Rounding swaps a pick or two next to the last selected score. A fully wrong selection errs by more than 0.5.
constexpr double kSwappedPicksTolerance = 3 * kBf16Tolerance;
// In an FP8 pool, the least difference can tip an element to the next number, up to an eighth away. Floats tip very
// few. bf16 activations tip enough that two runs are about as far apart as FP8 is from bf16.
constexpr double kFloatFp8Tolerance = 4 * kBf16Step;
constexpr double kBf16Fp8Tolerance = 2 * kBf16Tolerance;
constexpr double kSwappedFp8PicksTolerance = 0.3;

constexpr float kRandomDeviation = 0.02F;
constexpr float kQueryDeviation = 1.25F;  // of a query's or a key's elements; their logits spread by its square

void MakeHybrid(ModelConfig& config) {
  config.rotary = PlainRotary(config.head_dim / 4, 1e5);
  config.gated_attention = true;
  config.delta = {.key_heads = 2, .value_heads = 4};
  LayerSpec attention = config.layers.front();
  attention.shared_gate = attention.has_experts;
  config.experts.shared_size = attention.has_experts ? config.intermediate_size : 0;
  const LayerSpec recurrent{
      .mixer = Mixer::kRecurrent, .has_experts = attention.has_experts, .shared_gate = attention.shared_gate};
  config.layers = {recurrent, attention, recurrent, attention};
}

void AddWindows(ModelConfig& config) {
  config.local_rotary = PlainRotary(config.head_dim, 1e3);
  config.embedding_scale = 50;
  LayerSpec full = config.layers.front();
  full.sandwich_norms = true;
  full.activation = Activation::kGelu;
  full.query_scale = 0.9F;
  LayerSpec local = full;
  local.window = 75;
  local.local_rotary = true;
  config.layers = {local, full, local, full};
}

// After AddWindows.
void MakeLikeGemma4(ModelConfig& config) {
  config.window_kv_heads = 2 * config.num_kv_heads;
  config.window_head_dim = config.head_dim / 2;
  config.rotary = ProportionalRotary(config.head_dim, 1e5, 0.25, 1);
  config.local_rotary = PlainRotary(config.window_head_dim, 1e3);
  config.logit_cap = 8;
  config.experts.shared_size = config.experts.count > 0 ? config.intermediate_size : 0;
  for (LayerSpec& layer : config.layers) {
    layer.norms_values = layer.has_scalar = true;
    layer.norms_each_branch = layer.has_experts;
  }
}

void AddSinksAndClamps(ModelConfig& config) {
  LayerSpec full = config.layers.front();
  full.output_bias = full.attention_sinks = true;
  if (full.has_experts) full.activation = Activation::kClamped;
  LayerSpec local = full;
  local.window = 40;
  config.layers = {full, local, full};
}

}  // namespace

std::string TargetName(const testing::TestParamInfo<Target>& info) {
  return testing::PrintToString(std::get<Device>(info.param)) + "_" + std::get<ModelShape>(info.param).name;
}

std::vector<ModelShape> AttentionShapes() {
  return {
      {.name = "group1_dim128", .heads = 2, .kv_heads = 2, .head_dim = 128},
      {.name = "group3_dim64", .heads = 9, .kv_heads = 3, .head_dim = 64, .hidden_size = 136, .mlp_width = 200},
      {.name = "group4_dim128", .heads = 8, .kv_heads = 2, .head_dim = 128, .qk_norm = true},
      {.name = "group7_dim64", .heads = 7, .kv_heads = 1, .head_dim = 64, .qkv_bias = true},
      {.name = "sinks_group8_dim64", .heads = 16, .kv_heads = 2, .head_dim = 64, .like_gpt_oss = true},
      {.name = "group20_dim64", .heads = 20, .kv_heads = 1, .head_dim = 64, .qk_norm = true},
      {.name = "hybrid_group8_dim256", .heads = 8, .kv_heads = 1, .head_dim = 256, .qk_norm = true, .hybrid = true},
      {.name = "windows_group3_dim128",
       .heads = 6,
       .kv_heads = 2,
       .head_dim = 128,
       .qk_norm = true,
       .like_gemma = true},
      {.name = "gemma4_group8_dim512",
       .heads = 8,
       .kv_heads = 1,
       .head_dim = 512,
       .qk_norm = true,
       .like_gemma4 = true},
  };
}

std::vector<ModelShape> Fp8Shapes() {
  return {
      {.name = "group4_dim128", .heads = 8, .kv_heads = 2, .head_dim = 128, .qk_norm = true, .kv_type = KvType::kFp8},
      {.name = "group7_dim64", .heads = 7, .kv_heads = 1, .head_dim = 64, .qkv_bias = true, .kv_type = KvType::kFp8},
      {.name = "group6_dim256", .heads = 6, .kv_heads = 1, .head_dim = 256, .kv_type = KvType::kFp8},
      {.name = "group5_dim512", .heads = 5, .kv_heads = 1, .head_dim = 512, .kv_type = KvType::kFp8},
  };
}

Job ForcedJob(int32_t prompt_length, int32_t num_tokens, const Policy& policy, uint32_t seed) {
  std::mt19937 random(seed);
  std::vector<int32_t> tokens;
  while (std::ssize(tokens) < prompt_length + num_tokens) {
    for (int i = 0; i < 6; ++i) tokens.push_back(kPoisonToken + 1 + static_cast<int32_t>(random() % 1000));
    const size_t start = random() % tokens.size();
    for (size_t i = 0, count = random() % 12; i < count; ++i) tokens.push_back(tokens[start + i]);
  }
  const auto split = tokens.begin() + prompt_length;
  return {.prompt = {tokens.begin(), split},
          .forced = {split, split + num_tokens},
          .num_tokens = num_tokens,
          .policy = policy};
}

std::vector<double> SortedErrors(const Outcome& actual, const Outcome& expected) {
  std::vector<double> errors;
  for (size_t step = 0; step < expected.tokens.size(); ++step) {
    const std::vector<float>& logits = expected.tokens[step].logits;
    double difference = 0;
    double size = 0;
    for (size_t i = 0; i < logits.size(); ++i) {
      const double gap = actual.tokens.at(step).logits.at(i) - logits[i];
      difference += gap * gap;
      size += double{logits[i]} * logits[i];
    }
    const double error = std::sqrt(difference / size);
    errors.push_back(std::isnan(error) ? INFINITY : error);
  }
  std::ranges::sort(errors);
  return errors;
}

double MedianError(const Outcome& actual, const Outcome& expected) {
  return SortedErrors(actual, expected).at(expected.tokens.size() / 2);
}

void ExecutorTest::SetUp() {
  const auto& [device, shape] = GetParam();
  if (device == Device::kCuda) {
    if (const absl::Status cuda = CudaAvailable(); !cuda.ok()) GTEST_SKIP() << cuda.message();
  }
  options_ = {.device = device,
              .cpu_threads = 2,
              .max_num_seqs = 4,
              .max_num_batched_tokens = 1024,
              .kv_type = shape.kv_type,
              .num_pages_override = 800,
              .max_packed_pages = 80,
              .tensor_parallel_size = shape.ranks};
  // See docs/testing.md on compute-sanitizer.
  options_.cuda_graphs = std::getenv("SFI_TEST_NO_GRAPHS") == nullptr;
  for (int32_t token = 0; token < shape.vocab_size; ++token) {
    if (IsBoundaryToken(token)) options_.boundary_tokens.push_back(token);
  }
  config_ = {
      .architecture = shape.name,
      .layers = std::vector<LayerSpec>(
          shape.layers, {.qkv_bias = shape.qkv_bias, .qk_norm = shape.qk_norm, .has_experts = shape.experts > 0}),
      .hidden_size = shape.hidden_size,
      .intermediate_size = shape.mlp_width,
      .num_heads = shape.heads,
      .num_kv_heads = shape.kv_heads,
      .head_dim = shape.head_dim,
      .vocab_size = shape.vocab_size,
      .max_context = kTestContext,
      .norm_epsilon = 1e-6F,
      .tied_embeddings = shape.tied,
      .rotary = PlainRotary(shape.head_dim, 1e5),
      .experts = {.count = shape.experts,
                  .per_token = 2,
                  .intermediate_size = shape.mlp_width,
                  .router = {.normalise = true}},
      .quantization = {.scheme = shape.weights}};
  if (shape.like_glm) {
    config_.rotary = PlainRotary(shape.head_dim / 2, 1e5);
    config_.experts.shared_size = shape.mlp_width;
    config_.experts.router = {RouterScoring::kSigmoid, /*normalise=*/true, /*scale=*/2.5F, /*groups=*/3,
                              /*kept_groups=*/2};
    for (LayerSpec& layer : config_.layers) layer.router_bias = true;
  }
  if (shape.hybrid) MakeHybrid(config_);
  config_.experts.shared_size *= shape.shared_widths;
  if (shape.like_gemma || shape.like_gemma4) AddWindows(config_);
  if (shape.like_gemma4) MakeLikeGemma4(config_);
  if (shape.like_gpt_oss) AddSinksAndClamps(config_);

  weights_ = RandomWeights(config_);
  const int64_t hidden = shape.hidden_size;
  const float unit_scale = 1 / (kRandomDeviation * std::sqrt(static_cast<float>(hidden)));
  for (LayerWeights& layer : weights_.layers) {
    if (DeltaWeights& delta = layer.delta; delta.output.size() > 0) {
      for (WeightTensor* taps : {&delta.query_taps, &delta.key_taps, &delta.value_taps})
        Materialise(*taps, 2 / kRandomDeviation);
      Materialise(delta.log_rates, 1 / kRandomDeviation);
      delta.log_rates.addend = -4;  // heads remember for tens to hundreds of tokens
      continue;
    }
    // Gates and sinks weaken attention. Window layers are the same under every policy, so they count for less.
    const bool has_pages = config_.layers[&layer - weights_.layers.data()].has_pages();
    const float output_scale = !has_pages ? 10 : shape.like_gpt_oss ? 70 : shape.hybrid ? 45 : 20;
    Materialise(layer.query, kQueryDeviation * unit_scale);
    Materialise(layer.key, kQueryDeviation * unit_scale);
    Materialise(layer.output, output_scale / std::sqrt(static_cast<float>(config_.query_width())));
    Materialise(layer.sinks, 2 / kRandomDeviation);
    layer.sinks.addend = 3;  // the log-sum-exp of a few tokens
    layer.mixer_output_norm.addend = has_pages ? 0.9F : 0.3F;
    layer.mlp_output_norm.addend = 0.3F;
    layer.query_norm.addend = layer.key_norm.addend = kQueryDeviation;
  }
  weights_.final_norm.addend = 2 * unit_scale;  // logits spread by 2
  if (!shape.tied) {
    std::ranges::fill(Materialise(weights_.embedding, 1).subspan(kPoisonToken * hidden, hidden), FloatToBf16(NAN));
  }
  if (shape.twin_logits) {
    const std::span<uint16_t> head = Materialise(weights_.lm_head, 1);
    for (int64_t row = 1; row < shape.vocab_size; row += 2) {
      std::copy_n(&head[(row - 1) * hidden], hidden, &head[row * hidden]);
    }
  }
}

std::span<uint16_t> ExecutorTest::Materialise(WeightTensor& tensor, float scale) {
  std::vector<uint16_t>& values = storage_.emplace_back(tensor.size());
  ReadAsBf16(tensor, 0, values);
  for (uint16_t& value : values) value = FloatToBf16(Bf16ToFloat(value) * scale);
  tensor.type = StoredType::kBf16;
  tensor.addend = 0;
  tensor.data = reinterpret_cast<const std::byte*>(values.data());
  return values;
}

std::unique_ptr<Executor> ExecutorTest::Create() {
  return CreateTestExecutor(options_, config_, weights_, [](int64_t, int64_t) {}).value();
}

void ExecutorTest::ExpectSame(const Job& job, const Outcome& actual, const Outcome& expected) const {
  SCOPED_TRACE("a prompt of " + std::to_string(job.prompt.size()) + " tokens, with selected " +
               (job.policy.sparse ? std::to_string(job.policy.selected) : "all"));
  ASSERT_EQ(std::ssize(expected.tokens), job.num_tokens);
  ASSERT_EQ(std::ssize(actual.tokens), job.num_tokens);
  bool has_picks = config_.experts.count > 0;  // rounding can swap those of a router too
  for (int32_t step = 0; step < job.num_tokens; ++step) {
    const auto facts = [step](const Outcome& outcome) {
      const OutputToken& token = outcome.tokens[step];
      return std::tuple(step, token.token, static_cast<int32_t>(token.kind), token.context_tokens, token.tokens_read);
    };
    ASSERT_EQ(facts(actual), facts(expected));
    has_picks = has_picks || (expected.tokens[step].kind == StepKind::kFast && job.policy.selected > 0);
  }
  const bool floats = options_.device == Device::kCpu;
  const bool fp8 = options_.kv_type == KvType::kFp8;
  const double float_tolerance = fp8 ? kFloatFp8Tolerance : kFloatTolerance;
  const double bf16_tolerance = fp8 ? kBf16Fp8Tolerance : kBf16Tolerance;
  const double picks_tolerance = fp8 ? kSwappedFp8PicksTolerance : kSwappedPicksTolerance;
  const std::vector<double> errors = SortedErrors(actual, expected);
  EXPECT_LE(has_picks ? errors.front() : errors.back(), floats ? float_tolerance : bf16_tolerance);
  if (has_picks) {
    EXPECT_LE(MedianError(actual, expected), floats ? float_tolerance : picks_tolerance);
  }
}

void ExecutorTest::ExpectSameAsAlone(Executor& executor, std::span<const Job> jobs,
                                     std::span<const Outcome> outcomes) const {
  for (uint32_t i = 0; i < jobs.size(); ++i)
    ExpectSame(jobs[i], outcomes[i], RunJob(executor, jobs[i], {.seed = i + 100}));
}

}  // namespace sfi
