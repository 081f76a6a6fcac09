#include <gmock/gmock.h>

#include "tests/cuda/gpu_test.h"
#include "tests/cuda/scene.h"
#include "worker/cuda/cuda_limits.h"
#include "worker/rpc/model_fit.h"

namespace sfi::cuda {
namespace {

using testing::HasSubstr;

class MemoryTest : public GpuTest {
 protected:
  static ModelConfig Config(int32_t intermediate_size = 64, int32_t max_context = 4096) {
    ModelConfig config = AttentionConfig(28, 16, 8, 128);
    config.hidden_size = 256;
    config.intermediate_size = intermediate_size;
    config.max_context = max_context;
    config.rotary.inverse_frequencies.assign(64, 0.01F);
    return config;
  }

  static absl::StatusOr<std::unique_ptr<Executor>> Create(const WorkerOptions& options,
                                                          const ModelConfig& config = Config(),
                                                          const LoadProgressCallback& on_progress = {}) {
    return CreateCudaExecutor(options, config, RandomWeights(config), on_progress);
  }
};

TEST_F(MemoryTest, AModelThatIsTooLargeIsRefusedBeforeItLoads) {
  EXPECT_THAT(std::string{Create({}, Config(1 << 26)).status().message()},
              AllOf(HasSubstr("the model does not fit"), HasSubstr("--gpu-memory-utilization")));
}

TEST_F(MemoryTest, TheCheckOfAConfigAgreesWithTheExecutorOnTheLongestContext) {
  const ModelConfig config = Config(4096, 1 << 20);
  cudaDeviceProp properties{};
  SFI_CUDA_CHECK(cudaGetDeviceProperties(&properties, 0));
  const GpuMemory gpu{properties.name, static_cast<int64_t>(properties.totalGlobalMem), BufferBytes};
  constexpr int32_t kMargin = 256;  // tokens, for the padding between weights
  for (const KvType type : {KvType::kBf16, KvType::kFp8}) {
    WorkerOptions options{.max_model_len = kMargin, .gpu_memory_utilization = 0.25F, .kv_type = type};
    while (CheckFitsGpus(options, config, gpu).ok()) options.max_model_len += kMargin;
    bool loaded = false;
    EXPECT_THAT(std::string{Create(options, config, [&](int64_t, int64_t) { loaded = true; }).status().message()},
                HasSubstr("fewer than one context"));
    EXPECT_FALSE(loaded);
    options.max_model_len -= 2 * kMargin;
    EXPECT_EQ(Create(options, config).status(), absl::OkStatus());
  }
}

TEST_F(MemoryTest, APoolThatIsTooLargeIsRefusedAndTheGpuStaysUsable) {
  EXPECT_THAT(std::string{Create({.num_pages_override = 4'000'000}).status().message()},
              HasSubstr("lower --num-gpu-blocks-override"));
  EXPECT_TRUE(Create({.max_num_seqs = 2, .num_pages_override = 300}).ok());
}

TEST_F(MemoryTest, ThePoolStaysWithinTheGrantAndFp8NearlyDoublesIt) {
  std::vector<int32_t> pages;
  for (const KvType type : {KvType::kBf16, KvType::kFp8}) {
    const auto executor = Create({.max_num_seqs = 8, .gpu_memory_utilization = 0.25F, .kv_type = type});
    ASSERT_TRUE(executor.ok()) << executor.status();
    const WorkerLimits& limits = (*executor)->limits();
    const int64_t after_weights = limits.granted_bytes - limits.weight_bytes;
    EXPECT_LT(limits.num_pages * limits.page_bytes, after_weights);
    EXPECT_GT(limits.num_pages * limits.page_bytes, after_weights - (int64_t{5} << 29U));
    pages.push_back(limits.num_pages);
  }
  EXPECT_GT(pages[1], 1.9 * pages[0]);
}

}  // namespace
}  // namespace sfi::cuda
