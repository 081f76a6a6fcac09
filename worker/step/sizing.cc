#include "worker/step/sizing.h"

#include "absl/strings/str_format.h"
#include "base/units.h"
#include "kernels/common/kv_layout.h"

namespace sfi {

absl::StatusOr<int32_t> RequestedContext(const WorkerOptions& options, int32_t model_context) {
  if (options.max_model_len <= 0) return model_context;
  if (options.max_model_len > model_context) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "--max-model-len %d is more than the model's context of %d tokens; lower it, or extend the context with rotary "
        "scaling through --hf-overrides",
        options.max_model_len, model_context));
  }
  return options.max_model_len;
}

absl::StatusOr<int32_t> FitContextToPool(const WorkerOptions& options, int32_t requested, int32_t num_pages) {
  const int64_t pool_tokens = int64_t{num_pages} * kPageTokens;
  if (requested <= pool_tokens) return requested;
  const bool sized_by_hand = options.num_pages_override > 0;
  const bool may_cut =
      options.max_model_len == kLongestThatFits || (sized_by_hand && options.max_model_len == kModelsOwnLength);
  if (may_cut && pool_tokens > 0) return static_cast<int32_t>(pool_tokens);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the KV cache has room for %d tokens, fewer than one context of %d; lower --max-model-len (or set it to auto), "
      "or raise %s",
      pool_tokens, requested, sized_by_hand ? "--num-gpu-blocks-override" : "--gpu-memory-utilization"));
}

absl::StatusOr<int64_t> GpuHostTierBytes(const WorkerOptions& options, const HostMemory& ram) {
  if (!HasGpuHostTier(options)) return 0;
  if (!options.kv_offloading_gib) return ram.available_bytes / 4 / options.num_workers;
  const double bytes = *options.kv_offloading_gib * kGibibyte;
  // When a worker restarts, the others' tiers have already left the available memory.
  const auto available = static_cast<double>(ram.available_bytes);
  const double room = options.is_restart ? available : available / options.num_workers;
  if (bytes <= room) return static_cast<int64_t>(bytes);
  return absl::ResourceExhaustedError(absl::StrFormat(
      "--kv-offloading-size gives each worker %.1f GiB, and only %.1f GiB of RAM is available for each; lower it",
      bytes / kGibibyte, room / kGibibyte));
}

}  // namespace sfi
