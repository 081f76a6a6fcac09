#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "kernels/common/policy.h"

namespace sfi {

enum class Device : int32_t { kAuto, kCuda, kCpu };

inline constexpr int32_t kModelsOwnLength = 0;   // max_model_len: the checkpoint's context; refuse if it does not fit
inline constexpr int32_t kLongestThatFits = -1;  // max_model_len `auto`: the checkpoint's context, cut to the pool

// Everything a worker needs to start. Zero means "choose for this device" unless a comment says otherwise.
struct WorkerOptions {
  std::string model_dir;     // holds the safetensors files; unused with dummy_weights
  std::string model_config;  // the text of config.json, with overrides applied
  bool dummy_weights = false;
  Device device = Device::kAuto;
  int32_t worker_index = 0;  // its GPUs are those from worker_index * tensor_parallel_size on
  int32_t num_workers = 1;   // CPU workers share the cores and the memory
  int32_t cpu_threads = 0;
  int32_t max_model_len = kModelsOwnLength;
  int32_t max_num_seqs = 0;
  int32_t max_num_batched_tokens = 0;  // prefill and decode tokens of one step; at least kPromptQueries
  float gpu_memory_utilization = 0.9F;
  KvType kv_type = KvType::kBf16;
  int32_t num_pages_override = 0;
  int32_t max_packed_pages = 0;  // the largest Policy::MaxPackedPages that a request may bring; zero means zero
  bool layer_budgets = false;    // whether one may bring a policy that DiffersByLayer
  bool prefix_caching = true;
  bool cuda_graphs = true;
  bool overlap_selection = true;         // select and pack on a second stream
  std::vector<int32_t> boundary_tokens;  // ids that can trigger a slow step
  std::vector<std::string> token_bytes;  // by id, for grammars, which never allow a token that has none
  int32_t tensor_parallel_size = 1;      // the ranks that share the model, each with a GPU of its own
  bool check_only = false;               // load nothing: refuse as a start would, or else give empty limits, and exit
  // Host memory for pages that the pool evicts, over all ranks. Zero means none, and unset leaves it to the device.
  std::optional<double> kv_offloading_gib;
  bool is_restart = false;  // an earlier process of this worker has been up

  void MakeRoomFor(const Policy& policy) {
    max_packed_pages = std::max(max_packed_pages, policy.MaxPackedPages());
    layer_budgets = layer_budgets || policy.DiffersByLayer();
  }

  bool operator==(const WorkerOptions&) const = default;
};

// What a started worker can hold. Bytes are summed over its ranks.
struct WorkerLimits {
  Device device = Device::kCpu;
  std::string device_name;
  int32_t vocab_size = 0;
  int32_t num_pages = 0;
  int32_t max_model_len = 0;  // prompt and output together; at most the pool's tokens
  int32_t max_num_seqs = 0;
  int32_t max_num_batched_tokens = 0;
  // Selector scratch. Over the rows of one step that could select, the contexts, each rounded up to whole pages, must
  // not add up to more. At least one context of max_model_len fits.
  int64_t selector_tokens = 0;
  int64_t weight_bytes = 0;  // what a decode step of one row reads of the weights
  int64_t page_bytes = 0;
  int64_t granted_bytes = 0;    // the device memory that the options allow; zero on the CPU
  double read_bytes_per_s = 0;  // the device's measured memory bandwidth; zero if unknown
  // The most positions that one step samples at: all tokens of its decode rows, one for each prefill that it ends, and
  // the prompt tokens that it scores. Anything below max_num_seqs means max_num_seqs.
  int32_t max_sampled_tokens = 0;
  int32_t max_drafts = 0;  // that one row can verify: at most kMaxDrafts
  // The lengths of the other stores in worker/step/block_copy.h. With both at zero, a plan copies nothing.
  int32_t num_host_pages = 0;
  int32_t num_snapshots = 0;   // above zero if, and only if, the model has state outside its pages
  bool sparse_prefill = true;  // if false, no SlotStart may have a policy that PrefillsSparsely

  bool operator==(const WorkerLimits&) const = default;
};

}  // namespace sfi
