// Sizes, splits and fits of the named shapes, all from their configs.

#include "worker/rpc/model_fit.h"

#include <gmock/gmock.h>

#include "server/hub/shapes.h"
#include "worker/model/footprint.h"
#include "worker/model/sharding.h"
#include "worker/rpc/device_choice.h"
#include "worker/step/sizing.h"

namespace sfi {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

// tests/cuda/memory_test.cc holds the real size of the buffers to an executor's.
GpuMemory Card(const char* name, int64_t gibibytes) {
  return {name, gibibytes * kGiB, [](const WorkerOptions&, const ModelConfig&, int32_t, int64_t) { return 2 * kGiB; }};
}

ModelConfig Shape(const char* name, const std::string& overrides = "") {
  return ParseModelConfig(ShapeConfig(name, kShapeContext, overrides).value_or("")).value();
}

void ExpectRefused(const absl::Status& status, const std::vector<const char*>& parts) {
  for (const char* part : parts) EXPECT_THAT(std::string{status.message()}, testing::HasSubstr(part));
}

Footprint FootprintOn(Device device, const ModelConfig& config, int32_t ranks = 1) {
  return FootprintOfRanks(config, RandomWeights(config), device, ranks);
}

TEST(ShapesTest, HaveThePublishedParameterCounts) {
  for (const auto& [name, parameters] : {std::pair<const char*, int64_t>{"Qwen3-0.6B", 596'049'920},
                                         {"Qwen3-4B", 4'022'468'096},
                                         {"Qwen3-8B", 8'190'735'360},
                                         {"Qwen3-8B-FP8", 8'190'735'360},
                                         {"Qwen3-30B-A3B", 30'532'122'624},
                                         {"Qwen3-235B-A22B", 235'093'634'560},
                                         {"Qwen3-Next-80B-A3B", 79'674'391'296},
                                         {"Qwen3.5-9B", 8'953'803'264},
                                         {"Qwen3.5-35B-A3B", 34'660'610'688},
                                         {"SmolLM3-3B", 3'075'098'624},
                                         {"Gemma-3-27B", 27'009'346'304},
                                         {"Gemma-4-31B", 30'697'345'340},
                                         {"Gemma-4-26B-A4B", 25'233'141'790},
                                         {"gpt-oss-20b", 20'914'757'184},
                                         {"GLM-4.5-Air", 106'852'251'264},
                                         {"Devstral-Small", 23'572'403'200}}) {
    EXPECT_EQ(RandomWeights(Shape(name)).NumElements(), parameters) << name;
  }
  EXPECT_EQ(ParseModelConfig(ShapeConfig("Qwen3-4B", 140'000, "").value_or("")).value().max_context, 140'000);
  EXPECT_EQ(ShapeConfig("Qwen/Qwen3-4B", 1024, ""), std::nullopt);
}

TEST(FootprintTest, AStepReadsOnlyATokensExpertsAndNoUntiedEmbedding) {
  const Footprint footprint = FootprintOn(Device::kCuda, Shape("Qwen3-30B-A3B"));
  EXPECT_EQ(footprint.held_bytes, 2 * 30'532'122'624);
  EXPECT_EQ(footprint.step_bytes, 2 * (30'532'122'624 - int64_t{48} * 120 * 3 * 768 * 2048 - int64_t{151936} * 2048));
}

TEST(FootprintTest, OnlyAGpuKeepsFp8AndOnlyForTheModulesThatAreConverted) {
  constexpr int64_t kBf16Bytes = 2 * 8'190'735'360;
  constexpr int64_t kMatrix = int64_t{4096} * 12288;
  constexpr int64_t kLayer = 3 * kMatrix + int64_t{4096} * (2 * 4096 + 2 * 1024);
  const auto saving = [](int64_t elements) { return elements - elements / 128 / 128 * 4; };
  EXPECT_EQ(FootprintOn(Device::kCpu, Shape("Qwen3-8B-FP8")).held_bytes, kBf16Bytes);
  EXPECT_EQ(FootprintOn(Device::kCuda, Shape("Qwen3-8B-FP8")).held_bytes, kBf16Bytes - saving(36 * kLayer));
  const ModelConfig some = Shape("Qwen3-8B-FP8", R"({"quantization_config": {"modules_to_not_convert":
      ["lm_head", "model.layers.1", "down_proj", "model.layers.2.mlp.up_proj", "model.layers.3.mlp.gate"]}})");
  EXPECT_EQ(FootprintOn(Device::kCuda, some).held_bytes, kBf16Bytes - saving(35 * (kLayer - kMatrix) - kMatrix));
}

TEST(FootprintTest, FourBitsTakeAWordMoreForEachGroup) {
  constexpr int64_t kBf16Bytes = 2 * 8'190'735'360;
  constexpr int64_t kMlps = int64_t{36} * 3 * 4096 * 12288;
  constexpr int64_t kAttention = int64_t{36} * 4096 * (2 * 4096 + 2 * 1024);
  const auto saving = [](int64_t elements, int64_t group) { return elements * 3 / 2 - elements / group * 4; };
  EXPECT_EQ(FootprintOn(Device::kCuda, Shape("Qwen3-8B-AWQ")).held_bytes, kBf16Bytes - saving(kMlps + kAttention, 128));
  const ModelConfig mlps = Shape("Qwen3-8B", R"({"quantization_config": {"quant_method": "compressed-tensors",
      "format": "pack-quantized", "ignore": ["re:.*[.]0[.]"],
      "config_groups": {"a": {"targets": ["re:.*mlp"], "weights": {"num_bits": 4, "group_size": 32}}}}})");
  EXPECT_EQ(FootprintOn(Device::kCuda, mlps).held_bytes, kBf16Bytes - saving(kMlps / 36 * 35, 32));
}

TEST(FootprintTest, RanksReplicateOnlyNormsRoutersAndSpareKvHeads) {
  const ModelConfig config = Shape("Qwen3-235B-A22B");
  constexpr int64_t kOnAll = 94 * (2 * 4096 + 2 * 128 + 128 * 4096) + 4096;
  constexpr int64_t kKvProjections = int64_t{94} * 2 * 512 * 4096;
  EXPECT_EQ(FootprintOn(Device::kCpu, config, 8).held_bytes, 2 * (235'093'634'560 + 7 * kOnAll + kKvProjections));
}

TEST(ShardingTest, SizesThatDoNotDivideAreRefusedWithThoseThatDo) {
  ExpectRefused(CheckDivides(Shape("Qwen3-30B-A3B"), 3),
                {"--tensor-parallel-size 3", "32 attention heads", "can: 1, 2, 4, 8, 16, 32"});
  ExpectRefused(CheckDivides(Shape("Qwen3-8B", R"({"num_attention_heads": 24})"), 3),
                {"8 KV heads", "can: 1, 2, 4, 8, 24"});
  ExpectRefused(CheckDivides(Shape("Qwen3-8B", R"({"intermediate_size": 24})"), 2), {"divide intermediate_size (24)"});
  ExpectRefused(CheckDivides(Shape("Qwen3-30B-A3B", R"({"moe_intermediate_size": 48})"), 4),
                {"moe_intermediate_size (48)"});
  ExpectRefused(CheckDivides(Shape("Qwen3-8B", R"({"vocab_size": 3})"), 4), {"vocab_size"});
  EXPECT_TRUE(CheckDivides(Shape("Qwen3-30B-A3B", R"({"intermediate_size": 8})"), 8).ok()) << "no layer has that width";
}

TEST(ModelFitTest, CountsTheGpusForTheWeightsTheBuffersAndOneContext) {
  EXPECT_EQ(GpusNeeded({}, Shape("Qwen3-30B-A3B"), Card("H100", 79)), 1);
  EXPECT_EQ(GpusNeeded({}, Shape("Qwen3-235B-A22B"), Card("H100", 79)), 8);
  EXPECT_EQ(GpusNeeded({}, Shape("Qwen3-235B-A22B"), Card("H200", 140)), 4);
  EXPECT_EQ(GpusNeeded({}, Shape("Qwen3-235B-A22B-FP8"), Card("H100", 79)), 4);
  EXPECT_EQ(GpusNeeded({}, Shape("Qwen3-235B-A22B-FP8"), Card("H200", 140)), 2);

  const ModelConfig config = Shape("Qwen3-8B");  // 16.4 GB, and 6.1 GB for its context
  const GpuMemory a10 = Card("A10", 24);
  EXPECT_EQ(GpusNeeded({}, config, a10), 2);
  EXPECT_EQ(GpusNeeded({.gpu_memory_utilization = 0.95F}, config, a10), 2) << "all but the buffers would fit";
  EXPECT_EQ(GpusNeeded({.gpu_memory_utilization = 1}, config, a10), 1);
  EXPECT_EQ(GpusNeeded({.max_model_len = 16384}, config, a10), 1);
  EXPECT_EQ(GpusNeeded({.max_model_len = kLongestThatFits}, config, a10), 1);
  EXPECT_EQ(GpusNeeded({.kv_type = KvType::kFp8}, config, a10), 1);
  EXPECT_EQ(GpusNeeded({}, config, Card("toy", 1)), std::nullopt);
}

TEST(ModelFitTest, AGpuRefusalSaysWhatWouldDo) {
  const ModelConfig dense = Shape("Qwen3-8B");
  EXPECT_TRUE(CheckFitsGpus({}, dense, Card("H100", 79)).ok());
  ExpectRefused(CheckFitsGpus({}, dense, Card("A10", 24)),
                {"16.4 GB, its buffers 2.1 GB and a context of 40960 tokens 6.1 GB", "of A10", "lower --max-model-len",
                 "need 2 such GPUs"});
  ExpectRefused(CheckFitsGpus({.gpu_memory_utilization = 0.1F}, dense, Card("H100", 79)),
                {"raise --gpu-memory-utilization"});
  ExpectRefused(CheckFitsGpus({.max_model_len = kLongestThatFits}, dense, Card("small", 19)),
                {"its buffers 2.1 GB, and", "--max-num-batched-tokens"});
  EXPECT_TRUE(CheckFitsGpus({.num_pages_override = 8}, dense, Card("small", 19)).ok());
  ExpectRefused(CheckFitsGpus({}, dense, Card("toy", 1)), {"no --tensor-parallel-size"});
  ExpectRefused(CheckFitsGpus({.max_model_len = 1 << 20}, dense, Card("H100", 79)), {"more than the model's context"});
  ExpectRefused(CheckFitsGpus({}, Shape("Qwen3-235B-A22B"), Card("H100", 79)),
                {"470.2 GB", "need 8 such GPUs (--tensor-parallel-size 8)"});
  EXPECT_TRUE(CheckFitsGpus({.tensor_parallel_size = 8}, Shape("Qwen3-235B-A22B"), Card("H100", 79)).ok());
  EXPECT_TRUE(CheckFitsGpus({}, Shape("Qwen3-8B-FP8"), Card("A10", 24)).ok());
}

TEST(ModelFitTest, ACpuRefusalSpeaksOfRam) {
  const HostMemory ram{.total_bytes = 40 * kGiB, .available_bytes = 32 * kGiB};
  ExpectRefused(CheckFitsRam({}, Shape("Qwen3-30B-A3B-FP8"), ram), {"56.9 GiB in the bf16", "32.0 GiB of RAM"});
  EXPECT_TRUE(CheckFitsRam({.num_workers = 2, .max_model_len = 1024}, Shape("Qwen3-8B"), ram).ok());
  ExpectRefused(CheckFitsRam({.num_workers = 3, .max_model_len = 1024}, Shape("Qwen3-8B"), ram),
                {"--workers 3 needs 45.8 GiB", "40.0 GiB of RAM"});
}

TEST(ModelFitTest, WorkersTimesRanksMustFitTheGpus) {
  EXPECT_EQ(ChooseDevice({.num_workers = 2, .tensor_parallel_size = 4}, 8).value().device, Device::kCuda);
  ExpectRefused(ChooseDevice({.num_workers = 2, .tensor_parallel_size = 4}, 7).status(),
                {"--workers 2 with --tensor-parallel-size 4 needs 8 GPUs, but only 7"});
  EXPECT_EQ(ChooseDevice({.device = Device::kCpu, .tensor_parallel_size = 4}, 1).value().device, Device::kCpu);
}

TEST(GpuHostTier, WorkersShareAQuarterOfTheAvailableMemoryUnlessToldOtherwise) {
  const HostMemory ram{.total_bytes = 200 * kGiB, .available_bytes = 160 * kGiB};
  EXPECT_EQ(GpuHostTierBytes({.num_workers = 4}, ram).value(), 10 * kGiB);
  EXPECT_EQ(GpuHostTierBytes({.num_workers = 4, .kv_offloading_gib = 45, .is_restart = true}, ram).value(), 45 * kGiB);
  EXPECT_EQ(GpuHostTierBytes({.kv_offloading_gib = 0}, ram).value(), 0);
  EXPECT_EQ(GpuHostTierBytes({.prefix_caching = false}, ram).value(), 0);
  ExpectRefused(GpuHostTierBytes({.num_workers = 4, .kv_offloading_gib = 45}, ram).status(), {"only 40.0 GiB"});
  ExpectRefused(GpuHostTierBytes({.kv_offloading_gib = 170}, ram).status(), {"--kv-offloading-size", "only 160.0 GiB"});
}

}  // namespace
}  // namespace sfi
