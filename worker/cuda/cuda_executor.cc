#include "worker/cuda/cuda_executor.h"

#include <algorithm>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "kernels/cuda/memory_ops.h"
#include "worker/cuda/cuda_limits.h"
#include "worker/cuda/nccl_links.h"
#include "worker/cuda/step_runner.h"
#include "worker/model/footprint.h"
#include "worker/model/sharding.h"
#include "worker/ranks/rank_group.h"
#include "worker/ranks/thread_collective.h"
#include "worker/step/sizing.h"

namespace sfi {
namespace cuda {
namespace {

double Gigabytes(int64_t bytes) { return static_cast<double>(bytes) / 1e9; }

// Zero if the pool is too small to tell memory from cache.
double MeasureBandwidth(const DeviceState& state, cudaStream_t stream) {
  const size_t bytes = std::min<size_t>(state.pool.DataBytes(), size_t{8} << 30U);
  if (bytes < size_t{1} << 30U) return 0;
  const Event start = CreateEvent(cudaEventDefault);
  const Event end = CreateEvent(cudaEventDefault);
  double best = 0;
  for (int run = 0; run < 4; ++run) {
    SFI_CUDA_CHECK(cudaEventRecord(start.get(), stream));
    ReadEverything(state.pool.data, bytes, state.echo.matches, stream);
    SFI_CUDA_CHECK(cudaEventRecord(end.get(), stream));
    SFI_CUDA_CHECK(cudaEventSynchronize(end.get()));
    float milliseconds = 0;
    SFI_CUDA_CHECK(cudaEventElapsedTime(&milliseconds, start.get(), end.get()));
    best = std::max(best, static_cast<double>(bytes) / milliseconds * 1e3);
  }
  return best;
}

// One rank. Decides what fits the current GPU, and owns it. StepRunner does the steps.
class CudaExecutor final : public Executor {
 public:
  CudaExecutor(ModelConfig config, Stream stream) : config_(std::move(config)), stream_(std::move(stream)) {}

  // `threads` is null if this rank has the whole model. `host_bytes` is its share of the host tier.
  absl::Status Start(const WorkerOptions& options, const cudaDeviceProp& properties, RankSetup& setup,
                     std::unique_ptr<Collective> threads, int64_t host_bytes) {
    const ModelWeights& weights = setup.weights;
    SFI_RETURN_IF_ERROR(DescribeDevice(options, properties));
    const Footprint footprint = FootprintOf(config_, weights, Device::kCuda);
    limits_.weight_bytes = footprint.step_bytes;
    const auto free_at_start = static_cast<int64_t>(FreeDeviceBytes());
    const int64_t usable = std::min(limits_.granted_bytes, free_at_start) - kGpuRuntimeBytes;
    const int64_t model_bytes = footprint.held_bytes;
    const auto does_not_fit = [&](std::string_view what, std::string_view remedy) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%s: the weights take %.1f GB, and %s has %.1f GB free and grants %.1f GB; %s", what, Gigabytes(model_bytes),
          limits_.device_name, Gigabytes(free_at_start), Gigabytes(limits_.granted_bytes), remedy));
    };
    if (model_bytes > usable) {
      return does_not_fit("the model does not fit",
                          "raise --gpu-memory-utilization, or use a GPU with more free memory");
    }

    // The fixed arrays grow with the context, so one that may be cut is first cut to the largest pool there could be.
    const auto pages_in = [&](int64_t bytes) {
      return options.num_pages_override > 0 ? options.num_pages_override : PagesThatFit(options, bytes);
    };
    limits_.max_model_len = FitContextToPool(options, limits_.max_model_len, pages_in(usable - model_bytes))
                                .value_or(limits_.max_model_len);
    FixedBuffers& buffers = buffers_.emplace(options, config_, limits_, threads != nullptr, memory_, stream_.get());
    DeviceState& state = buffers.state;
    if (threads != nullptr) ranks_.emplace(config_, state, std::move(setup.links), std::move(threads), stream_.get());
    const auto size_pool = [&](int64_t bytes_to_come) -> absl::Status {
      limits_.num_pages = pages_in(usable - memory_.bytes() - bytes_to_come);
      if (memory_.exhausted() || limits_.num_pages <= 0) {
        return does_not_fit("no memory is left for the KV cache",
                            "raise --gpu-memory-utilization, or lower --max-model-len, --max-num-batched-tokens or "
                            "--max-num-seqs");
      }
      SFI_ASSIGN_OR_RETURN(limits_.max_model_len, FitContextToPool(options, limits_.max_model_len, limits_.num_pages));
      return absl::OkStatus();
    };
    SFI_RETURN_IF_ERROR(size_pool(model_bytes));  // so that a refusal need not wait for the load
    weights_ = UploadWeights(config_, weights, memory_, setup.on_progress);
    SFI_RETURN_IF_ERROR(size_pool(0));
    limits_.selector_tokens = kPageTokens * std::min(kSelectorTokensPerPoolToken * limits_.num_pages,
                                                     int64_t{limits_.max_num_seqs} * PagesFor(limits_.max_model_len));
    AllocatePool(config_, options, limits_, memory_, state);
    if (memory_.exhausted()) {
      return does_not_fit(
          absl::StrFormat("a KV cache of %d pages does not fit", limits_.num_pages),
          options.num_pages_override > 0 ? "lower --num-gpu-blocks-override" : "lower --gpu-memory-utilization");
    }
    limits_.read_bytes_per_s = MeasureBandwidth(state, stream_.get());
    limits_.num_host_pages = static_cast<int32_t>(std::min<int64_t>(host_bytes / limits_.page_bytes, kMostHostPages));
    if (limits_.num_host_pages > 0) {
      host_tier_.emplace(state.pool, buffers.staging, limits_.num_host_pages, !options.kv_offloading_gib.has_value());
    }
    runner_.emplace(config_, options, limits_, weights_, state, buffers.blas, ranks_ ? &*ranks_ : nullptr,
                    stream_.get());
    return absl::OkStatus();
  }

  const WorkerLimits& limits() const override { return limits_; }
  int preferred_steps_in_flight() const override { return kMaxStepsInFlight; }
  void Submit(const StepPlan& plan) override {
    SFI_CHECK(host_tier_ || plan.transfers.empty());
    for (const SlotStart& start : plan.starts) {
      SFI_CHECK(!start.policy.DiffersByLayer() || buffers_->state.step.layer_copies > 0);
      SFI_CHECK(!start.policy.PrefillsSparsely() || limits_.sparse_prefill);
    }
    std::unique_lock<std::mutex> no_pinning;
    if (host_tier_) {
      host_tier_->Start(plan.transfers);
      host_tier_->Await(plan.awaited_transfers);
      if (ranks_) no_pinning = std::unique_lock(host_tier_->pinning());
    }
    runner_->Submit(plan);
  }
  void SupplyMasks(std::span<const uint32_t> masks) override { runner_->SupplyMasks(masks); }
  StepResult Collect() override {
    StepResult result = runner_->Collect();
    if (host_tier_) {
      result.finished_transfers = host_tier_->finished();
      result.host_memory_is_short = host_tier_->memory_is_short();
    }
    return result;
  }

 private:
  // Fills the limits that do not depend on the size of the pool.
  absl::Status DescribeDevice(const WorkerOptions& options, const cudaDeviceProp& properties) {
    if (Gpu().code_architecture == 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "this build has no code for %s (sm_%d); it needs sm_80 or later, listed in SFI_CUDA_ARCHITECTURES",
          properties.name, Gpu().compute_capability));
    }
    // The kernels' pipelines are sized when they are compiled, so the device is asked whether they fit.
    constexpr size_t kDeepPipelineBytes = size_t{128} << 10U;
    if (HasDeepPipelines(Gpu().code_architecture) && properties.sharedMemPerBlockOptin < kDeepPipelineBytes) {
      return absl::FailedPreconditionError(
          absl::StrFormat("this build's code for sm_%d needs more than the %d KiB of shared memory of %s; add %d to "
                          "SFI_CUDA_ARCHITECTURES",
                          Gpu().code_architecture, properties.sharedMemPerBlockOptin >> 10U, properties.name,
                          Gpu().compute_capability));
    }
    const size_t attention_bytes = DecodeSharedBytes({LayoutOf(config_, 0), options.kv_type}, config_.num_heads);
    if (attention_bytes > properties.sharedMemPerBlockOptin) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "attention with heads of %d needs %d KiB of shared memory, and %s has %d KiB", config_.head_dim,
          attention_bytes >> 10U, properties.name, properties.sharedMemPerBlockOptin >> 10U));
    }
    SFI_ASSIGN_OR_RETURN(const int32_t context, RequestedContext(options, config_.max_context));
    limits_ = BatchLimits(options, config_, context, static_cast<int64_t>(properties.totalGlobalMem));
    limits_.device_name = properties.name;
    return absl::OkStatus();
  }

  int32_t PagesThatFit(const WorkerOptions& options, int64_t bytes) const {
    const int64_t scratch_per_page = ScratchBytesPerPage(options, config_);
    // Decode attention numbers a layer's cells in 32 bits.
    return static_cast<int32_t>(std::min<int64_t>(bytes / (limits_.page_bytes + scratch_per_page),
                                                  INT32_MAX / kPageTokens / config_.num_kv_heads));
  }

  ModelConfig config_;
  WorkerLimits limits_;
  Stream stream_;
  DeviceArena memory_;
  std::optional<FixedBuffers> buffers_;
  DeviceWeights weights_{};
  std::optional<HostTier> host_tier_;
  std::optional<RankExchanges> ranks_;
  std::optional<StepRunner> runner_;  // last, so that the GPU is idle before anything else is freed
};

struct OpenedGpu {
  cudaDeviceProp properties;
  Stream stream;
};

absl::StatusOr<std::vector<OpenedGpu>> OpenGpus(std::span<const int> devices) {
  std::vector<OpenedGpu> gpus;
  for (const int device : devices) {
    SFI_ASSIGN_OR_RETURN(const cudaDeviceProp properties, UseGpu(device));
    gpus.push_back({properties, CreateStream()});
    // Unlike GPUs would split their sums differently, and could then sample different tokens.
    if (const std::string_view first = gpus.front().properties.name; first != properties.name) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "a worker's GPUs must be alike, but GPU %d is %s and GPU %d is %s; choose others with CUDA_VISIBLE_DEVICES",
          devices.front(), first, device, properties.name));
    }
  }
  return gpus;
}

}  // namespace
}  // namespace cuda

absl::StatusOr<int> CountCudaDevices() {
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error == cudaSuccess) return count;
  int driver = 0;  // 1000 x major + 10 x minor, or zero without a driver
  static_cast<void>(cudaDriverGetVersion(&driver));
  if (driver == 0) return absl::UnavailableError("no NVIDIA driver is installed");
  // A machine may have a driver's libraries and no card.
  if (error == cudaErrorNoDevice || error == cudaErrorStubLibrary)
    return absl::UnavailableError(cudaGetErrorString(error));
  const std::string version = absl::StrFormat("the NVIDIA driver is for CUDA %d.%d", driver / 1000, driver % 1000 / 10);
  if (error == cudaErrorInsufficientDriver) {
    return absl::FailedPreconditionError(version + ", and this build needs CUDA 13.0: install driver 580 or later");
  }
  return absl::FailedPreconditionError(
      absl::StrFormat("%s, and does not work: %s", version, cudaGetErrorString(error)));
}

absl::StatusOr<cudaDeviceProp> UseGpu(int device) {
  cudaDeviceProp properties{};
  cudaError_t error = cudaSetDevice(device);
  if (error == cudaSuccess) error = cudaGetDeviceProperties(&properties, device);
  if (error == cudaSuccess) return properties;
  return absl::UnavailableError(absl::StrFormat("cannot use GPU %d: %s", device, cudaGetErrorString(error)));
}

absl::StatusOr<std::unique_ptr<Executor>> CreateCudaExecutor(const WorkerOptions& options, const ModelConfig& config,
                                                             const ModelWeights& weights,
                                                             const LoadProgressCallback& on_progress) {
  std::vector<int> devices(options.tensor_parallel_size);
  std::iota(devices.begin(), devices.end(), options.worker_index * options.tensor_parallel_size);
  return CreateCudaRanks(options, config, weights, on_progress, devices,
                         devices.size() > 1 ? cuda::LinkWithNccl : cuda::RankLinker());
}

absl::StatusOr<std::unique_ptr<Executor>> CreateCudaRanks(const WorkerOptions& options, const ModelConfig& config,
                                                          const ModelWeights& weights,
                                                          const LoadProgressCallback& on_progress,
                                                          std::span<const int> devices, const cuda::RankLinker& link) {
  const int32_t ranks = options.tensor_parallel_size;
  SFI_CHECK(std::ssize(devices) == ranks && (link != nullptr || ranks == 1));
  SFI_RETURN_IF_ERROR(CheckDivides(config, ranks));
  SFI_ASSIGN_OR_RETURN(const int64_t host_bytes, GpuHostTierBytes(options, ReadHostMemory()));
  SFI_ASSIGN_OR_RETURN(std::vector<cuda::OpenedGpu> gpus, cuda::OpenGpus(devices));
  std::vector<RankLinks> links(1);
  if (link != nullptr) {
    std::vector<cuda::RankPlace> places(ranks);
    for (int32_t rank = 0; rank < ranks; ++rank) places[rank] = {devices[rank], gpus[rank].stream.get()};
    SFI_ASSIGN_OR_RETURN(links, link(places, KvReplicas(config, ranks)));
  }
  std::vector<RankLinks> threads = LinkThreads(ranks, 1);
  const auto create_rank = [&](RankSetup setup) -> absl::StatusOr<std::unique_ptr<Executor>> {
    const int32_t rank = link != nullptr ? setup.links.all->rank() : 0;
    SFI_CUDA_CHECK(cudaSetDevice(devices[rank]));
    auto executor = std::make_unique<cuda::CudaExecutor>(setup.config, std::move(gpus[rank].stream));
    SFI_RETURN_IF_ERROR(executor->Start(options, gpus[rank].properties, setup,
                                        link != nullptr ? std::move(threads[rank].all) : nullptr, host_bytes / ranks));
    return executor;
  };
  return CreateRanks(config, weights, std::move(links), on_progress, create_rank);
}

}  // namespace sfi
