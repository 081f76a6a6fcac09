#include "worker/cpu/cpu_limits.h"

#include <gtest/gtest.h>

#include "base/host_resources.h"
#include "tests/model/scratch_folder.h"

namespace sfi {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;

TEST(HostResourcesTest, AQuotaOnAnyAncestorCutsTheCores) {
  const ScratchFolder root;
  const int32_t all = UsableCores(root.path());
  root.Write("proc/self/cgroup", "0::/pod/container\n");
  root.Write("sys/fs/cgroup/pod/container/cpu.max", "max 100000\n");
  EXPECT_EQ(UsableCores(root.path()), all);
  for (const char* quota : {"150000 100000\n", "20000 100000\n"}) {
    root.Write("sys/fs/cgroup/pod/cpu.max", quota);
    EXPECT_EQ(UsableCores(root.path()), 1);
  }
}

TEST(HostResourcesTest, ReadsVersionTwoMemoryLimits) {
  const ScratchFolder root;
  root.Write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n");
  root.Write("proc/self/cgroup", "0::/\n");
  root.Write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(ReadHostMemory(root.path()).available_bytes, 8000 * 1024);
  EXPECT_EQ(ReadHostMemory(root.path()).total_bytes, 9000 * 1024);
  root.Write("sys/fs/cgroup/memory.max", "5000\n");
  root.Write("sys/fs/cgroup/memory.current", "4000\n");
  root.Write("sys/fs/cgroup/memory.stat", "anon 1000\ninactive_file 2500\nactive_file 500\n");
  EXPECT_EQ(ReadHostMemory(root.path()).available_bytes, 4000);
  EXPECT_EQ(ReadHostMemory(root.path()).total_bytes, 5000);
}

TEST(HostResourcesTest, ReadsVersionOneLimits) {
  const ScratchFolder root;
  const int32_t all = UsableCores(root.path());
  root.Write("proc/meminfo", "MemAvailable: 8000 kB\n");
  root.Write("proc/self/cgroup", "5:memory:/not/mounted/here\n3:cpu,cpuacct:/\n");
  root.Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "7000\n");
  root.Write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.Write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(ReadHostMemory(root.path()).available_bytes, 5000);
  EXPECT_EQ(UsableCores(root.path()), all);
  root.Write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  EXPECT_EQ(UsableCores(root.path()), 1);
}

// Qwen3-0.6B's shape: 1.1 GiB of weights, and 4.4 GiB for one context.
absl::StatusOr<WorkerLimits> Choose(const WorkerOptions& options, int64_t available_bytes, int64_t used_bytes = 0) {
  const ModelConfig config{.layers = std::vector<LayerSpec>(28),
                           .hidden_size = 1024,
                           .intermediate_size = 3072,
                           .num_heads = 16,
                           .num_kv_heads = 8,
                           .head_dim = 128,
                           .vocab_size = 151936,
                           .max_context = 40960,
                           .tied_embeddings = true};
  return ChooseCpuLimits(options, config, RandomWeights(config), {available_bytes + used_bytes, available_bytes});
}

double PoolGiB(const WorkerLimits& limits) { return static_cast<double>(limits.num_pages * limits.page_bytes) / kGiB; }

TEST(CpuLimitsTest, ThePoolTakesHalfOfWhatIsLeftOrOneContext) {
  EXPECT_NEAR(PoolGiB(Choose({}, 64 * kGiB).value()), 28.2, 0.1);
  EXPECT_NEAR(PoolGiB(Choose({.num_workers = 2}, 64 * kGiB).value()), 14.1, 0.1);
  const WorkerLimits tight = Choose({.max_packed_pages = 97}, 8 * kGiB).value();
  EXPECT_EQ(tight.num_pages, 40960 / kPageTokens + 97);
  EXPECT_EQ(tight.max_model_len, 40960);
  EXPECT_LT(PoolGiB(Choose({.max_model_len = 1024}, 1024 * kGiB).value()), 4);
}

TEST(CpuLimitsTest, TheHostTierHasItsSizeAndMustFit) {
  const WorkerLimits limits = Choose({.kv_offloading_gib = 20}, 64 * kGiB).value();
  EXPECT_EQ(limits.num_host_pages, 20 * kGiB / limits.page_bytes);
  EXPECT_NEAR(PoolGiB(limits), 18.2, 0.1);
  EXPECT_EQ(Choose({.prefix_caching = false, .kv_offloading_gib = 20}, 64 * kGiB)->num_host_pages, 0);
  const absl::Status refusal = Choose({.num_workers = 4, .kv_offloading_gib = 20}, 64 * kGiB).status();
  EXPECT_NE(refusal.message().find("--kv-offloading-size takes 80.0 GiB"), std::string::npos);
}

TEST(CpuLimitsTest, AWorkerRestartsBesideOthersWhoseHostTiersAreFull) {
  const WorkerOptions options{.num_workers = 4, .max_model_len = 8192, .kv_offloading_gib = 10};
  EXPECT_TRUE(Choose(options, /*available_bytes=*/24 * kGiB, /*used_bytes=*/40 * kGiB).ok());
  EXPECT_FALSE(Choose(options, /*available_bytes=*/8 * kGiB, /*used_bytes=*/56 * kGiB).ok());
}

TEST(CpuLimitsTest, WhatDoesNotFitIsRefusedOrCut) {
  EXPECT_NE(Choose({}, 4 * kGiB).status().message().find("--max-model-len"), std::string::npos);
  EXPECT_NE(Choose({}, kGiB).status().message().find("weights take 1.1 GiB"), std::string::npos);
  const WorkerLimits cut = Choose({.max_model_len = kLongestThatFits}, 4 * kGiB).value();
  EXPECT_NEAR(PoolGiB(cut), 2.5, 0.1);
  EXPECT_EQ(cut.max_model_len, cut.num_pages * kPageTokens);
}

}  // namespace
}  // namespace sfi
