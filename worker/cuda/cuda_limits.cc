#include "worker/cuda/cuda_limits.h"

#include <algorithm>

#include "worker/step/sizing.h"

namespace sfi::cuda {
namespace {

constexpr int32_t kDefaultMaxSeqs = 256;
constexpr int32_t kDefaultBatchedTokens = 8192;
constexpr int32_t kMostSnapshots = 1024;
constexpr int32_t kFullVerifies = 16;  // that one step has room for

static_assert(kMaxRowTokens == kMaxDrafts + 1);

}  // namespace

WorkerLimits BatchLimits(const WorkerOptions& options, const ModelConfig& config, int32_t max_model_len,
                         int64_t gpu_bytes) {
  WorkerLimits limits;
  limits.device = Device::kCuda;
  limits.vocab_size = config.vocab_size;
  limits.max_model_len = max_model_len;
  limits.max_num_batched_tokens =
      options.max_num_batched_tokens > 0 ? options.max_num_batched_tokens : kDefaultBatchedTokens;
  limits.granted_bytes = static_cast<int64_t>(static_cast<double>(gpu_bytes) * options.gpu_memory_utilization);
  const auto states_that_fit = [&](int64_t head_bytes, int32_t most) {
    return StatesThatFit(limits.granted_bytes,
                         config.num_state_heads() * head_bytes + config.num_ring_elements() * int64_t{sizeof(Bf16)},
                         most);
  };
  limits.max_num_seqs = options.max_num_seqs > 0
                            ? options.max_num_seqs
                            : states_that_fit(sizeof(DeltaState) + sizeof(DeltaKept), kDefaultMaxSeqs);
  if (config.has_slot_state()) {
    limits.num_snapshots = options.prefix_caching ? states_that_fit(sizeof(DeltaState), kMostSnapshots) : 1;
  }
  // Each costs four floats for every token of the vocabulary.
  limits.max_sampled_tokens =
      std::max(limits.max_num_seqs, std::min(limits.max_num_seqs, kFullVerifies) * (kMaxDrafts + 1));
  limits.max_drafts = MostRowTokens(config.group_size(), config.head_dim) - 1;
  limits.sparse_prefill = config.head_dim <= kMaxSparseHeadDim;
  limits.page_bytes = LayoutOf(config, 0).PageBytes(options.kv_type);
  return limits;
}

int64_t ScratchBytesPerPage(const WorkerOptions& options, const ModelConfig& config) {
  return kSelectorTokensPerPoolToken * kPageTokens * SelectorBytesPerToken(config, options.tensor_parallel_size);
}

FixedBuffers::FixedBuffers(const WorkerOptions& options, const ModelConfig& config, const WorkerLimits& limits,
                           bool is_linked, DeviceArena& memory, cudaStream_t stream)
    : state(AllocateFixedState(config, options, limits, memory)),
      staging(HasGpuHostTier(options) ? TransferStaging::Allocate(limits.page_bytes, memory) : TransferStaging()),
      blas(memory, stream) {
  if (is_linked) AllocateGatheredLogits(config, options.tensor_parallel_size, limits, memory, state);
}

int64_t BufferBytes(const WorkerOptions& options, const ModelConfig& config, int32_t context, int64_t gpu_bytes) {
  DeviceArena counted = DeviceArena::ThatOnlyCounts();
  const FixedBuffers buffers(options, config, BatchLimits(options, config, context, gpu_bytes),
                             options.tensor_parallel_size > 1, counted, nullptr);
  return counted.bytes() + PagesFor(context) * ScratchBytesPerPage(options, config);
}

}  // namespace sfi::cuda
