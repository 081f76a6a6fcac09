#include "kernels/common/selector_math.h"
#include "kernels/cuda/selector_stages.cuh"

namespace sfi::cuda {
namespace {

// A warp fills one cell of a packed page, and its tags.
template <int kHeadDim, typename Element>
__global__ void __launch_bounds__(kSelectorThreads) PackKernel(const __grid_constant__ SelectorLayer layer) {
  constexpr int kRowVectors = kHeadDim * sizeof(Element) / 16;
  constexpr int kCopies = Min(kPageTokens * kRowVectors / kWarpSize, 16);  // of a lane, in flight
  const KvLayout& layout = layer.pool.layout;
  const int32_t cells_per_job = layer.slots.max_packed_pages * layout.num_kv_heads;
  const JobList jobs(layer);
  const int32_t num_cells = jobs.NumJobs() * cells_per_job;

  for (int32_t item = Warp() * gridDim.x + blockIdx.x; item < num_cells; item += gridDim.x * kSelectorWarps) {
    const LayerJob job = jobs[item / cells_per_job];
    const int32_t index = item % cells_per_job / layout.num_kv_heads;
    const int32_t head = item % layout.num_kv_heads;
    const int32_t count = Min(job.policy.NumPacked(job.length) - index * kPageTokens, kPageTokens);
    if (count <= 0) continue;
    const int64_t cell = layout.Cell(job.layer, layer.slots.PackedPages(job.slot)[index], head);

    int64_t source = 0;  // of the key of token `lane`
    if (Lane() < count) {
      const int32_t place = index * kPageTokens + Lane();
      const int64_t offset = PositionOffset(job, layout.num_kv_heads, head);
      const bool is_sink = place < job.policy.sink;
      const int32_t position =
          is_sink ? place : layer.scratch.ChosenPositions(job.policy)[offset + place - job.policy.sink];
      const float score = is_sink ? 0 : layer.scratch.FinalScores(job.policy)[offset + position];
      const int64_t source_cell = ContextCell(layer, job, position, head);
      layer.pool.tags[KvLayout::TagOffset(cell, Lane())].packed = {static_cast<uint32_t>(position), ScoreCode(score)};
      source = layout.KeyOffset(source_cell, position % kPageTokens);
      if (kIsFp8<Element>) {
        layer.pool.scales[KvLayout::TagOffset(cell, Lane())] =
            layer.pool.scales[KvLayout::TagOffset(source_cell, position % kPageTokens)];
      }
    }
    auto* to = reinterpret_cast<uint4*>(layer.pool.Key<Element>(cell, 0)) + Lane();
#pragma unroll 1
    for (int first = 0; first < 2 * kPageTokens * kRowVectors; first += kCopies * kWarpSize) {  // keys, then values
      uint4 vectors[kCopies];
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        const uint32_t vector = first + i * kWarpSize + Lane();
        const int row = vector / kRowVectors;
        const int token = row % kPageTokens;
        const Element* from = layer.pool.Key<Element>(0, row - token) + __shfl_sync(kAllLanes, source, token);
        vectors[i] = token < count ? __ldcs(reinterpret_cast<const uint4*>(from) + vector % kRowVectors) : uint4{};
      }
#pragma unroll
      for (int i = 0; i < kCopies; ++i) __stcs(to + first + i * kWarpSize, vectors[i]);
    }
  }
}

}  // namespace

void Select(const SelectorLayer& layer, const SelectorExchanges& exchanges, cudaStream_t stream) {
  GatherEvidence(layer, exchanges, stream);
  ScoreCandidates(layer, exchanges, stream);
  ChoosePositions(layer, stream);
}

void Pack(const SelectorLayer& layer, cudaStream_t stream) {
  WithPoolFormat(layer.pool, [&]<int kHeadDim, typename Element>() {
    Launch(PackKernel<kHeadDim, Element>, SelectorShape(), stream, layer);
  });
  Summarise(layer, stream);
}

}  // namespace sfi::cuda
