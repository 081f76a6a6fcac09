#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/spdlog.h>
#include <sys/stat.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "absl/strings/str_cat.h"
#include "base/host_resources.h"
#include "base/status_context.h"
#include "base/status_macros.h"
#include "wire/channel.h"
#include "worker/cpu/cpu_executor.h"
#include "worker/engine/engine.h"
#include "worker/grammar/compiler_process.h"
#include "worker/model/key_bias.h"
#include "worker/model/model_config.h"
#include "worker/model/model_weights.h"
#include "worker/rpc/device_choice.h"
#include "worker/rpc/model_fit.h"
#include "worker/rpc/server_link.h"
#include "worker/step/sizing.h"

#ifdef SFI_WITH_CUDA
#include "worker/cuda/cuda_executor.h"
#include "worker/cuda/cuda_limits.h"
#include "worker/cuda/nccl_links.h"
#endif

namespace sfi {
namespace {

constexpr int kUsageExit = 2;

absl::StatusOr<int> CountGpus() {
#ifdef SFI_WITH_CUDA
  return CountCudaDevices();
#else
  return absl::UnavailableError("this build has no CUDA support");
#endif
}

absl::StatusOr<GpuMemory> DescribeGpu([[maybe_unused]] int index) {
#ifdef SFI_WITH_CUDA
  SFI_ASSIGN_OR_RETURN(const cudaDeviceProp properties, UseGpu(index));
  return GpuMemory{properties.name, static_cast<int64_t>(properties.totalGlobalMem), cuda::BufferBytes};
#else
  return CountGpus().status();
#endif
}

// Chooses the device, and refuses what cannot run on it. Reads no weights.
absl::StatusOr<DeviceChoice> CheckStart(const WorkerOptions& options, const ModelConfig& config) {
  // Counting starts the driver, which a CPU worker should leave alone.
  SFI_ASSIGN_OR_RETURN(DeviceChoice choice, ChooseDevice(options, options.device == Device::kCpu ? 0 : CountGpus()));
  if (choice.device == Device::kCuda) {
    SFI_ASSIGN_OR_RETURN(const GpuMemory gpu, DescribeGpu(options.worker_index * options.tensor_parallel_size));
    SFI_RETURN_IF_ERROR(CheckFitsGpus(options, config, gpu));
    SFI_RETURN_IF_ERROR(GpuHostTierBytes(options, ReadHostMemory()).status());
#ifdef SFI_WITH_CUDA
    if (options.tensor_parallel_size > 1) SFI_RETURN_IF_ERROR(cuda::NcclAvailable());
#endif
    return choice;
  }
  absl::Status fits = CheckFitsRam(options, config, ReadHostMemory());
  if (fits.ok()) return choice;
  if (choice.fallback_reason.empty() || !absl::IsResourceExhausted(fits)) return fits;
  return At(absl::StrCat("on the CPU (", choice.fallback_reason, ")"), fits);
}

// Null if the options ask only for the check.
absl::StatusOr<std::unique_ptr<Executor>> LoadExecutor(const WorkerOptions& options,
                                                       const LoadProgressCallback& on_progress) {
  SFI_ASSIGN_OR_RETURN(const ModelConfig config, ParseModelConfig(options.model_config));
  SFI_ASSIGN_OR_RETURN(const DeviceChoice choice, CheckStart(options, config));
  if (options.check_only) return nullptr;
  if (!choice.fallback_reason.empty()) spdlog::warn("running on the CPU: {}", choice.fallback_reason);

  SFI_ASSIGN_OR_RETURN(const ModelWeights weights,
                       options.dummy_weights ? RandomWeights(config) : OpenCheckpoint(options.model_dir, config));
  if (options.kv_type == KvType::kFp8) SFI_RETURN_IF_ERROR(CheckKeysSuitFp8(config, weights));
#ifdef SFI_WITH_CUDA
  if (choice.device == Device::kCuda) return CreateCudaExecutor(options, config, weights, on_progress);
#endif
  return CreateCpuExecutor(options, config, weights, on_progress);
}

int Serve(const WorkerOptions& options, wire::WorkerChannel& channel) {
  spdlog::set_default_logger(spdlog::stderr_color_mt(absl::StrCat("worker ", options.worker_index)));
  spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%l%$ %n: %v");
#ifdef SFI_WITH_CUDA
  if (options.tensor_parallel_size > 1) cuda::SetEnvironmentForNccl();
#endif
  ServerLink link(channel);
  const auto executor = LoadExecutor(options, [&link](int64_t loaded_bytes, int64_t total_bytes) {
    link.outbox().Post(wire::LoadProgress{.loaded_bytes = loaded_bytes, .total_bytes = total_bytes});
  });
  if (!executor.ok()) {
    link.outbox().Post(wire::StartFailure{executor.status()});
    return EXIT_FAILURE;
  }
  if (options.check_only) {
    link.outbox().Post(WorkerLimits{});
    return EXIT_SUCCESS;
  }
  Engine engine(options, **executor, link.inbox(), link.outbox(), {.program = "/proc/self/exe"});
  link.outbox().Post((*executor)->limits());
  engine.Run();
  return EXIT_SUCCESS;
}

int ExplainUse() {
  static_cast<void>(std::fputs(
      "sfi-worker runs a model for `sfi serve` and `sfi bench`, which start it themselves. Try `sfi --help`.\n",
      stderr));
  return kUsageExit;
}

int RunWorker(const std::vector<std::string>& arguments) {
  if (arguments.size() == 1 && arguments[0] == kCompileGrammarsFlag) return CompileGrammars();
  if (arguments.size() == 2 && arguments[0] == "--log-level") {
    spdlog::set_level(spdlog::level::from_str(arguments[1]));
  } else if (!arguments.empty()) {
    return ExplainUse();
  }
  struct stat descriptor {};
  if (fstat(wire::kWorkerDescriptor, &descriptor) != 0 || !S_ISSOCK(descriptor.st_mode)) return ExplainUse();
  // Ctrl-C and a supervisor's stop reach the whole process group. The server drains first, then closes the stream.
  static_cast<void>(std::signal(SIGINT, SIG_IGN));
  static_cast<void>(std::signal(SIGTERM, SIG_IGN));

  wire::WorkerChannel channel(wire::kWorkerDescriptor);
  const absl::StatusOr<wire::ToWorker> first = channel.Receive();
  if (absl::IsUnavailable(first.status())) return EXIT_SUCCESS;
  const auto* options = first.ok() ? std::get_if<WorkerOptions>(&*first) : nullptr;
  return options == nullptr ? ExplainUse() : Serve(*options, channel);
}

}  // namespace
}  // namespace sfi

int main(int argc, char** argv) { return sfi::RunWorker({argv + 1, argv + argc}); }
