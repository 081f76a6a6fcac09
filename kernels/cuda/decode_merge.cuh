#pragma once

#include <cstdint>

#include "kernels/cuda/decode_softmax.cuh"

// The split-KV merge of decode attention, done inside the attention kernel. Each block that shares a segment publishes
// its partial result in global memory. The first few blocks of the segment then wait for all of them, and each merges a
// share. A published word is never zero, so it serves as its own ready flag and the exchange takes one trip through L2.
//
// Waits cannot form a cycle, because a block waits only after it has published all its own results. GPUs start blocks
// in order, although CUDA does not promise it. So only one segment can be waiting for a block that has not started, and
// its waiting blocks are fewer than the SMs.
namespace sfi::cuda {

// The global memory through which one block passes a MergedSlice to another. It is all zero while empty.
class SliceMailbox {
 public:
  struct Words {
    uint4 values;
    uint4 sums;

    __device__ bool IsWhole() const {
      return Min(Min(Min(values.x, values.y), Min(values.z, values.w)), Min(Min(sums.x, sums.y), sums.z)) != 0;
    }
  };
  static_assert(sizeof(Words) == AttentionScratch::kWordsPerSlice * sizeof(uint32_t));

  __device__ explicit SliceMailbox(Words* words) : words_(words) {}

  __device__ void Put(const MergedSlice& slice) const {
    StoreForGpu(&words_->values, Encode(slice.values));
    StoreForGpu(&words_->sums, Encode(slice.PackedSums()));
  }
  __device__ Words Peek() const { return {LoadFromGpu(&words_->values), LoadFromGpu(&words_->sums)}; }
  __device__ void Take(const Words& seen, MergedSlice& merged) const {
    *words_ = {};
    merged.Add(Decode(seen.values), Decode(seen.sums));
  }

 private:
  // Zero is reserved for "not written yet", so each float's bits are inverted. Only one NaN would then be zero, and it
  // is changed to another NaN.
  __device__ static uint4 Encode(float4 v) {
    const auto word = [](float x) { return Max(~__float_as_uint(x), 1U); };
    return {word(v.x), word(v.y), word(v.z), word(v.w)};
  }
  __device__ static float4 Decode(uint4 v) {
    return {__uint_as_float(~v.x), __uint_as_float(~v.y), __uint_as_float(~v.z), __uint_as_float(~v.w)};
  }

  Words* words_;
};

// The whole block calls each method. The constructor does the divisions, so that they need not follow the last page.
template <int kHeadDim>
class SegmentMerger {
 public:
  __device__ SegmentMerger(const DecodeLayer& layer, const Segment& segment, int32_t items_per_block, bool selects)
      : layer_(&layer),
        normalisers_(selects ? layer.OwnRecord().normalisers : nullptr),
        first_head_(segment.first_head),
        first_output_(segment.row_index * layer.num_heads + segment.first_head),
        num_heads_(segment.num_heads),
        first_block_(segment.first_item / items_per_block),
        num_blocks_((segment.end_item - 1) / items_per_block - first_block_ + 1),
        begins_within_block_(segment.first_item > first_block_ * items_per_block) {
    const int32_t mergers = Min(Max((num_blocks_ - 1) / 2, 1), kMaxMergers);
    const int32_t share = CeilDiv(NumSlices(), mergers);
    first_slice_ = OwnBlock() * share;  // past the end in a block that does not merge
    end_slice_ = num_blocks_ == 1 ? 0 : Min(first_slice_ + share, NumSlices());
    while (share << (lane_bits_ + 1) <= kThreads && 2 << lane_bits_ <= Min(num_blocks_ / 2, kWarpSize)) ++lane_bits_;
  }

  // Called after each segment that the block works on, once its warps have stored their partial results. A segment that
  // no other block shares is written straight to the output.
  __device__ void Publish(const float* warp_partials) const {
    for (int32_t slice = threadIdx.x; slice < NumSlices(); slice += kThreads) {
      const MergedSlice merged = MergeWarps(warp_partials, slice);
      num_blocks_ == 1 ? Output(merged, slice) : MailboxOf(OwnBlock(), slice).Put(merged);
    }
  }

  // Called once, after the block's last Publish.
  __device__ void MergeShare() const {
    const int lanes = 1 << lane_bits_;
    const int turn = Lane() & (lanes - 1);
    for (int32_t first = first_slice_; first < end_slice_; first += kThreads >> lane_bits_) {
      const int32_t slice = first + (threadIdx.x >> lane_bits_);
      MergedSlice merged = slice < end_slice_ ? MergePublished(slice, turn, lanes) : MergedSlice{};
      for (int bit = 1; bit < lanes; bit *= 2) merged.AddLane(bit);
      if (slice < end_slice_ && turn == 0) Output(merged, slice);
    }
  }

 private:
  static constexpr int kThreads = kAttentionWarps * kWarpSize;
  static constexpr int kHeadSlices = kHeadDim / 4;
  static constexpr int kMaxMergers = 16;

  __device__ int32_t NumSlices() const { return num_heads_ * kHeadSlices; }
  __device__ int32_t OwnBlock() const { return static_cast<int32_t>(blockIdx.x) - first_block_; }

  // A block has at most two shared segments: the one that it begins in, and one that begins in it.
  __device__ SliceMailbox MailboxOf(int32_t block, int32_t slice) const {
    const int32_t place = 2 * (first_block_ + block) + (block == 0 && begins_within_block_ ? 1 : 0);
    return SliceMailbox(reinterpret_cast<SliceMailbox::Words*>(layer_->scratch.mailboxes) +
                        place * kTileHeads * kHeadSlices + slice);
  }

  __device__ MergedSlice MergeWarps(const float* warp_partials, int32_t slice) const {
    MergedSlice merged;
#pragma unroll
    for (int warp = 0; warp < kAttentionWarps; ++warp) {
      const auto* part = reinterpret_cast<const float4*>(warp_partials + (warp * num_heads_ + slice / kHeadSlices) *
                                                                             kPartialFloats<kHeadDim>);
      merged.Add(part[slice % kHeadSlices], part[kHeadSlices]);
    }
    return merged;
  }

  __device__ MergedSlice MergePublished(int32_t slice, int32_t first_block, int32_t stride) const {
    constexpr int kBatch = 5;  // loads in flight
    MergedSlice merged;
    for (int32_t first = first_block; first < num_blocks_; first += kBatch * stride) {
      const auto exists = [&](int i) { return first + i * stride < num_blocks_; };
      SliceMailbox::Words seen[kBatch];
      for (bool whole = false; !whole;) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (exists(i)) seen[i] = MailboxOf(first + i * stride, slice).Peek();
        }
        whole = true;
#pragma unroll
        for (int i = 0; i < kBatch; ++i) whole = whole && (!exists(i) || seen[i].IsWhole());
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (exists(i)) MailboxOf(first + i * stride, slice).Take(seen[i], merged);
      }
    }
    return merged;
  }

  __device__ void Output(const MergedSlice& merged, int32_t slice) const {
    const uint32_t head = static_cast<uint32_t>(slice) / kHeadSlices;
    merged.StoreNormalised(layer_->output + int64_t{first_output_} * kHeadDim + 4 * slice, layer_->transform.sinks,
                           first_head_ + head);
    if (normalisers_ != nullptr && slice % kHeadSlices == 0) normalisers_[first_output_ + head] = merged.Normalisers();
  }

  const DecodeLayer* layer_;
  LogNormalisers* normalisers_;  // null unless the row selects
  int32_t first_head_;
  int32_t first_output_;  // the same head, counted over all rows
  int32_t num_heads_;
  int32_t first_block_;
  int32_t num_blocks_;
  bool begins_within_block_;
  int32_t first_slice_;  // of the share that this block merges
  int32_t end_slice_;
  int lane_bits_ = 0;  // if there are threads to spare, neighbouring lanes divide the partial results of one slice
};

}  // namespace sfi::cuda
