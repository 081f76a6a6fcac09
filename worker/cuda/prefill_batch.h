#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "worker/cuda/device_state.h"
#include "worker/step/step_plan.h"

namespace sfi::cuda {

// The prefill chunks of one step, laid out for the kernels once and used by every layer.
class PrefillBatch {
 public:
  // Queues the upload of the layout. The chunks' tokens follow each other in the batch from `first_token` on. `sparse`
  // has an entry for each chunk.
  PrefillBatch(const ModelConfig& config, const DeviceState& state, std::span<const PrefillChunk> chunks,
               std::span<const SparseBlocks> sparse, int32_t first_token, PinnedArena& memory, cudaStream_t stream);

  int32_t end_token() const { return end_token_; }
  const TiledChunks& tiled() const { return tiled_; }

  // qkv and output are the whole batch's, and the layer's keys and values are in the pool.
  void Attend(int32_t layer, const Bf16* qkv, const float* sinks, Bf16* output) const;

 private:
  // Consecutive tokens that are attended for together: dense ones of any chunks, or the sparse blocks of one.
  struct Run {
    std::vector<PrefillSpan> spans;
    std::optional<SparseSpan> sparse;
    PrefillShape shape;
    PrefillSchedule schedule;
  };
  // All the chunks, or with an FP8 pool those whose contexts WidenedPages holds at once.
  struct Group {
    std::vector<Run> runs;
    int32_t num_contexts = 0;
    int32_t widened_pages = 0;
    int32_t most_pages = 0;
  };

  void CutIntoTiles(std::span<const PrefillChunk> chunks, PinnedArena& memory);
  // Each adds the batch's next tokens to the last group. `first_page` is that of their context.
  void AddDense(int32_t first_page, int32_t begin, int32_t end);
  void AddSparse(int32_t first_page, const SparseBlocks& blocks);

  const DeviceState& state_;
  PrefillShape shape_;
  int32_t qkv_width_;
  int32_t end_token_;
  cudaStream_t stream_;
  std::vector<Group> groups_;
  TiledChunks tiled_{};
};

}  // namespace sfi::cuda
