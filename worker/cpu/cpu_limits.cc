#include "worker/cpu/cpu_limits.h"

#include "absl/strings/str_format.h"
#include "base/status_macros.h"
#include "base/units.h"
#include "kernels/common/policy.h"
#include "kernels/cpu/delta_net.h"
#include "worker/model/footprint.h"
#include "worker/model/sharding.h"
#include "worker/step/sizing.h"

namespace sfi {
namespace {

constexpr int32_t kDefaultMaxNumSeqs = 32;
// Larger steps are hardly faster for each token, and hold up the rows that decode.
constexpr int32_t kDefaultMaxNumBatchedTokens = 256;

int32_t ChoosePages(const WorkerOptions& options, const WorkerLimits& limits, int32_t context, double free_bytes) {
  if (options.num_pages_override > 0) return options.num_pages_override;
  const auto room = static_cast<int64_t>(Max(free_bytes, 0.0)) / Max(options.num_workers, 1) / limits.page_bytes;
  const int64_t one_request = int64_t{PagesFor(context)} + options.max_packed_pages;
  // The prefix cache has a use for some pages even if few requests run at once.
  const int64_t useful = one_request * Max(limits.max_num_seqs, kDefaultMaxNumSeqs);
  const int64_t pages = Min(room, Max(one_request, Min(room / 2, useful)));
  return static_cast<int32_t>(Min<int64_t>(pages, INT32_MAX / kPageTokens));
}

}  // namespace

absl::StatusOr<WorkerLimits> ChooseCpuLimits(const WorkerOptions& options, const ModelConfig& config,
                                             const ModelWeights& weights, const HostMemory& ram) {
  SFI_ASSIGN_OR_RETURN(const int32_t context, RequestedContext(options, config.max_context));
  const int32_t ranks = options.tensor_parallel_size;
  const Footprint footprint = FootprintOfRanks(config, weights, Device::kCpu, ranks);
  const auto held_bytes = static_cast<double>(footprint.held_bytes);
  const auto available = static_cast<double>(ram.available_bytes);
  if (held_bytes > available) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the model's weights take %.1f GiB%s, and %.1f GiB of RAM is available; choose a smaller model, %s",
        held_bytes / kGibibyte, config.is_quantized() ? " in the bf16 that the CPU holds them in" : "",
        available / kGibibyte,
        options.num_workers > 1 ? "or lower --workers" : "more RAM, or GPUs with --device cuda"));
  }
  // The pool is in host memory already, so there is no host tier unless one is asked for.
  const double tier_bytes = options.prefix_caching ? options.kv_offloading_gib.value_or(0) * kGibibyte : 0;
  // The other workers' tiers count against the total. When one restarts, they have already left the available memory.
  const int32_t workers = Max(options.num_workers, 1);
  const auto left_by_tiers = [&](double share) {
    return Min(share * available - tier_bytes, share * static_cast<double>(ram.total_bytes) - workers * tier_bytes) -
           held_bytes;
  };
  if (const double left = left_by_tiers(1); left < 0) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("--kv-offloading-size takes %.1f GiB over all workers, and RAM is %.1f GiB short of that and "
                        "the weights; lower it",
                        workers * tier_bytes / kGibibyte, -left / kGibibyte));
  }

  WorkerLimits limits{.device = Device::kCpu, .vocab_size = config.vocab_size};
  const int64_t state_bytes = config.num_state_heads() * DeltaHead::kBytes +
                              ranks * ShardConfig(config, ranks).num_ring_elements() * int64_t{sizeof(float)};
  const int32_t states = StatesThatFit(ram.total_bytes / workers, state_bytes, kDefaultMaxNumSeqs);
  limits.max_num_seqs = options.max_num_seqs > 0 ? options.max_num_seqs : states;
  limits.num_snapshots = state_bytes > 0 ? states : 0;
  const auto of_states = static_cast<double>(state_bytes * workers * (limits.max_num_seqs + limits.num_snapshots));
  limits.max_num_batched_tokens = options.max_num_batched_tokens > 0
                                      ? options.max_num_batched_tokens
                                      : Max(kDefaultMaxNumBatchedTokens, limits.max_num_seqs + kPromptQueries);
  limits.max_sampled_tokens = limits.max_num_seqs * (kMaxDrafts + 1);
  limits.max_drafts = kMaxDrafts;
  limits.weight_bytes = footprint.step_bytes;
  limits.page_bytes = ranks * LayoutOf(ShardConfig(config, ranks), 1).PageBytes(options.kv_type);
  limits.num_pages = ChoosePages(options, limits, context, left_by_tiers(options.gpu_memory_utilization) - of_states);
  limits.num_host_pages =
      static_cast<int32_t>(Min<int64_t>(static_cast<int64_t>(tier_bytes) / limits.page_bytes, kMostHostPages));
  SFI_ASSIGN_OR_RETURN(limits.max_model_len, FitContextToPool(options, context, limits.num_pages));
  // Rows select one after another, so any number of them can.
  limits.selector_tokens = int64_t{limits.max_num_seqs} * RoundUp(limits.max_model_len, kPageTokens);
  return limits;
}

}  // namespace sfi
