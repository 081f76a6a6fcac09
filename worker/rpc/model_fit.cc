#include "worker/rpc/model_fit.h"

#include <vector>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "base/units.h"
#include "worker/model/footprint.h"
#include "worker/model/sharding.h"
#include "worker/step/sizing.h"

namespace sfi {
namespace {

constexpr double kGigabyte = 1e9;

// Of one GPU, in bytes.
struct Need {
  double weights = 0;
  double buffers = 0;
  double context = 0;

  double total() const { return weights + buffers + context; }
};

// That the pool must hold, or zero if it may be cut.
int32_t RequiredContext(const WorkerOptions& options, const ModelConfig& config) {
  if (options.max_model_len == kLongestThatFits || options.num_pages_override > 0) return 0;
  return options.max_model_len > 0 ? options.max_model_len : config.max_context;
}

Need NeedOf(WorkerOptions options, const ModelConfig& config, const ModelWeights& weights, int32_t ranks,
            const GpuMemory& gpu) {
  options.tensor_parallel_size = ranks;
  const Footprint own = FootprintOf(config, ShardWeights(config, weights, ranks - 1, ranks), Device::kCuda);
  const ModelConfig share = ShardConfig(config, ranks);
  const int32_t context = RequiredContext(options, config);
  // With a pool that is sized by hand, only the weights are held to the grant.
  const int64_t buffers =
      options.num_pages_override > 0 ? 0 : gpu.buffer_bytes(options, share, Max(context, 1), gpu.bytes);
  return {static_cast<double>(own.held_bytes), static_cast<double>(buffers),
          static_cast<double>(LayoutOf(share, 1).PageBytes(options.kv_type)) * PagesFor(context)};
}

double UsableBytes(const WorkerOptions& options, int64_t gpu_bytes) {
  return Max(static_cast<double>(gpu_bytes) * options.gpu_memory_utilization - kGpuRuntimeBytes, 0.0);
}

std::string SayRemedy(const Need& need, double usable, int64_t gpu_bytes) {
  std::vector<const char*> remedies;
  if (need.total() <= static_cast<double>(gpu_bytes - kGpuRuntimeBytes))
    remedies.push_back("raise --gpu-memory-utilization");
  if (need.weights + need.buffers < usable) {
    remedies.push_back("lower --max-model-len (or set it to auto)");
  } else if (need.weights < usable) {
    remedies.push_back("lower --max-model-len, --max-num-batched-tokens and --max-num-seqs");
  } else if (remedies.empty() && need.weights < static_cast<double>(gpu_bytes - kGpuRuntimeBytes)) {
    remedies.push_back("raise --gpu-memory-utilization and lower --max-model-len");
  }
  return remedies.empty() ? "" : absl::StrJoin(remedies, ", or ") + "; as it is, ";
}

std::string SayGpusNeeded(std::optional<int32_t> needed) {
  if (!needed) return "no --tensor-parallel-size makes it fit such GPUs";
  return absl::StrFormat("it would need %d such GPUs (--tensor-parallel-size %d)", *needed, *needed);
}

}  // namespace

std::optional<int32_t> GpusNeeded(const WorkerOptions& options, const ModelConfig& config, const GpuMemory& gpu) {
  const ModelWeights weights = RandomWeights(config);
  for (int32_t ranks = 1; ranks <= kMaxRanks; ++ranks) {
    if (!CheckDivides(config, ranks).ok()) continue;
    const Need need = NeedOf(options, config, weights, ranks, gpu);
    if (need.total() <= UsableBytes(options, gpu.bytes)) return ranks;
  }
  return std::nullopt;
}

absl::Status CheckFitsGpus(const WorkerOptions& options, const ModelConfig& config, const GpuMemory& gpu) {
  const int32_t ranks = options.tensor_parallel_size;
  SFI_RETURN_IF_ERROR(CheckDivides(config, ranks));
  SFI_RETURN_IF_ERROR(RequestedContext(options, config.max_context).status());
  const Need need = NeedOf(options, config, RandomWeights(config), ranks, gpu);
  const double usable = UsableBytes(options, gpu.bytes);
  if (need.total() <= usable) return absl::OkStatus();

  std::string parts =
      absl::StrFormat("%sits weights take %.1f GB", ranks > 1 ? "on each GPU " : "", need.weights / kGigabyte);
  if (need.weights < usable) absl::StrAppendFormat(&parts, ", its buffers %.1f GB", need.buffers / kGigabyte);
  if (need.weights < usable && need.context > 0) {
    absl::StrAppendFormat(&parts, " and a context of %d tokens %.1f GB", RequiredContext(options, config),
                          need.context / kGigabyte);
  }
  return absl::ResourceExhaustedError(
      absl::StrFormat("the model does not fit: %s, and --gpu-memory-utilization %g leaves %.1f GB of %s; %s%s", parts,
                      options.gpu_memory_utilization, usable / kGigabyte, gpu.name, SayRemedy(need, usable, gpu.bytes),
                      SayGpusNeeded(GpusNeeded(options, config, gpu))));
}

absl::Status CheckFitsRam(const WorkerOptions& options, const ModelConfig& config, const HostMemory& ram) {
  const int32_t ranks = options.tensor_parallel_size;
  SFI_RETURN_IF_ERROR(CheckDivides(config, ranks));
  const ModelWeights weights = RandomWeights(config);
  SFI_RETURN_IF_ERROR(ChooseCpuLimits(options, config, weights, ram).status());
  const auto held = static_cast<double>(FootprintOfRanks(config, weights, Device::kCpu, ranks).held_bytes);
  const auto total = static_cast<double>(ram.total_bytes);
  if (held * options.num_workers <= total) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "--workers %d needs %.1f GiB for the copies of the weights, and there is %.1f GiB of RAM; lower it",
      options.num_workers, held * options.num_workers / kGibibyte, total / kGibibyte));
}

}  // namespace sfi
