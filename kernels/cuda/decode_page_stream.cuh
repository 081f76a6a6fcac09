#pragma once

#include <cstdint>

#include "kernels/cuda/decode_page_list.cuh"
#include "kernels/cuda/instructions.cuh"

// The page loader of decode attention for any GPU and cache type. Each warp copies its pages asynchronously into its
// own ring buffer in shared memory.
namespace sfi::cuda {

// A warp's own ring of pages in shared memory.
template <int kHeadDim, typename Element>
struct WarpRing {
  static constexpr int kRowVectors = kHeadDim * sizeof(Element) / 16;
  static constexpr int kCellBytes = 2 * kPageTokens * kHeadDim * sizeof(Element);
  static constexpr int kScaleBytes = kIsFp8<Element> ? kPageTokens * sizeof(TokenScales) : 0;
  static constexpr int kStageBytes = kCellBytes + kScaleBytes;
  static constexpr int Stages(int32_t architecture) {
    return Max((HasDeepPipelines(architecture) && kHeadDim <= 128 ? 24 : 16) * 1024 / kCellBytes, 1);
  }
  static constexpr int kStages = Stages(kCompiledArchitecture);

  // Where 16-byte vector `vector` of K's row (0 to 15) or V's (16 to 31) lies in a stage, clear of bank conflicts.
  __device__ static int Offset(int row, int vector) {
    return (row * kRowVectors + (vector ^ (kRowVectors >= 8 ? row % 8 : row / 2 % 4))) * 16;
  }
};

// It needs no block barrier, and prefetches across the ends of segments. Masked tokens are filled with zeros, so that a
// stale NaN cannot reach a product.
template <int kHeadDim, typename Element, typename Ring = WarpRing<kHeadDim, Element>>
class PageStream : public Ring {
 public:
  using Ring::kCellBytes;
  using Ring::kRowVectors;
  using Ring::kScaleBytes;
  using Ring::kStageBytes;
  using Ring::kStages;
  using Ring::Offset;

  __device__ PageStream(const DecodeLayer& layer, const KvSplit& kv_split, char* ring)
      : list_(layer, kv_split), ring_(ring) {
    const int64_t first_cell = layer.pool.layout.Cell(layer.layer, 0, 0);
    cells_ = reinterpret_cast<const char*>(layer.pool.Key<Element>(first_cell, 0));
    scales_ = reinterpret_cast<const char*>(layer.pool.scales + KvLayout::TagOffset(first_cell, 0));
  }

  // Starts the first copies, up to that of stage `end`. All stages must be started before the first Front.
  __device__ void Start(int end) {
#pragma unroll 1
    for (; started_ < end; ++started_) Pop();
  }

  // Waits for the oldest page.
  __device__ char* Front() const {
    WaitForWarpCopies<kStages - 1>();
    return ring_ + stage_ * kStageBytes;
  }
  __device__ uint32_t FrontMask() const { return __shfl_sync(kAllLanes, stage_mask_, stage_); }

  // Frees the oldest page's stage, and starts to copy the next page into it.
  __device__ void Pop() {
    __syncwarp();
    if (list_.HasNext()) list_.TakeNext([this](MaskedCell next) { StartCopy(next.cell, next.mask); });
    CommitCopies();
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
  }

 private:
  __device__ void StartCopy(int64_t cell, uint32_t mask) {
    const char* source = cells_ + cell * kCellBytes + Lane() * 16;
    const uint32_t target = SharedAddress(ring_ + stage_ * kStageBytes);
    if (Lane() * 16 < kScaleBytes) {
      CopyAsync(target + kCellBytes + Lane() * 16, scales_ + cell * kScaleBytes + Lane() * 16, true, policy_);
    }
    const auto copy = [&](uint32_t tokens) {
#pragma unroll
      for (int first = 0; first < 2 * kPageTokens * kRowVectors; first += kWarpSize) {
        const int row = first / kRowVectors;
        CopyAsync(target + Offset(row + Lane() / kRowVectors, first % kRowVectors + Lane() % kRowVectors),
                  source + first * 16, (tokens >> (row % kPageTokens) & 1U) != 0, policy_);
      }
    };
    // Most pages are whole, and then take half the instructions.
    mask == kWholePage ? copy(UINT32_MAX) : copy(mask >> (Lane() / kRowVectors));
    if (Lane() == stage_) stage_mask_ = mask;
  }

  PageList list_;
  char* ring_;
  const char* cells_;
  const char* scales_;
  uint64_t policy_ = ReadOncePolicy();
  int started_ = 0;
  int stage_ = 0;
  uint32_t stage_mask_ = 0;  // lane i keeps that of stage i
};

}  // namespace sfi::cuda
