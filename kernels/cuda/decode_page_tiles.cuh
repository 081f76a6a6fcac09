#pragma once

#include <cstdint>

#include "kernels/cuda/decode_page_stream.cuh"
#include "kernels/cuda/tile_copy.cuh"

// The page loader of decode attention for a bf16 cache on Hopper. A short step has one warp for each scheduler, so its
// time follows the number of instructions, and TMA copies a page with one.
namespace sfi::cuda {

// The cells of one layer, each as a tile of K's rows and then V's.
inline CUtensorMap MapCells(const KvPool& pool, int32_t layer) {
  const KvLayout& layout = pool.layout;
  return MapTiles(pool.Key<Bf16>(layout.Cell(layer, 0, 0), 0), 2 * kPageTokens, layout.head_dim,
                  {2 * kPageTokens, 1, layout.head_dim / kPanelColumns<Bf16>},
                  static_cast<int32_t>(layout.Cell(1, 0, 0)));
}

// Its methods are those of PageStream. Only the values of masked tokens are zeros, and their keys may be anything.
template <int kHeadDim>
class TilePageStream : public WarpRing<kHeadDim, Bf16> {
  using Ring = WarpRing<kHeadDim, Bf16>;

 public:
  __device__ static int Offset(int row, int vector) {
    return vector / 8 * 2 * kPageTokens * kLineBytes + TileOffset(row, vector % 8);
  }

  // `ring` and `filled`, a barrier for each stage, are this warp's own.
  __device__ TilePageStream(const DecodeLayer& layer, const KvSplit& kv_split, const CUtensorMap& cells, char* ring,
                            CopyBarrier* filled)
      : list_(layer, kv_split), cells_(cells), ring_(ring), filled_(filled) {
    if (Lane() < Ring::kStages) filled[Lane()].Init(1);
  }

  // Starts the first copies, up to that of stage `end`. All stages must be started before the first Front.
  __device__ void Start(int end) {
#pragma unroll 1
    for (; started_ < end; ++started_) {
      Pop();
      place_.parity = 0;
    }
  }

  __device__ char* Front() {
    char* page = ring_ + place_.stage * Ring::kStageBytes;
    front_mask_ = __shfl_sync(kAllLanes, stage_mask_, place_.stage);
    filled_[place_.stage].Wait(place_.parity);
    if (front_mask_ != kWholePage) ClearMaskedValues(page);
    return page;
  }
  __device__ uint32_t FrontMask() const { return front_mask_; }

  __device__ void Pop() {
    // Only a page that is not whole has been written to.
    if (front_mask_ != kWholePage) FenceBeforeTma();
    __syncwarp();
    if (list_.HasNext()) list_.TakeNext([this](MaskedCell next) { StartCopy(next); });
    place_.Advance(Ring::kStages);
  }

 private:
  __device__ void StartCopy(MaskedCell next) {
    if (Lane() == place_.stage) stage_mask_ = next.mask;
    if (!IsElectedLane()) return;
    if (next.mask == 0) return filled_[place_.stage].Arrive();
    filled_[place_.stage].ArriveWithTile(cells_, {0, static_cast<int32_t>(next.cell), 0},
                                         ring_ + place_.stage * Ring::kStageBytes, Ring::kCellBytes, ReadOncePolicy());
  }

  __device__ void ClearMaskedValues(char* page) const {
    const int token = Lane() % kPageTokens;
    if ((front_mask_ >> token & 1U) == 0) {
#pragma unroll
      for (int vector = 0; vector < Ring::kRowVectors; vector += 2) {
        *reinterpret_cast<uint4*>(page + Offset(kPageTokens + token, vector + Lane() / kPageTokens)) = {};
      }
    }
    __syncwarp();
  }

  PageList list_;
  const CUtensorMap& cells_;
  char* ring_;
  CopyBarrier* filled_;
  RingPlace place_;
  int started_ = 0;
  uint32_t stage_mask_ = 0;  // lane i keeps that of stage i
  uint32_t front_mask_ = kWholePage;
};

}  // namespace sfi::cuda
