#pragma once

#include "kernels/cuda/line_ring.cuh"
#include "kernels/cuda/warpgroup.cuh"

// A warpgroup's product of 64 rows of quantised weights with some tokens. The weights are widened in registers, where
// only the rows of a tile can be, so its columns are the tokens.
namespace sfi::cuda {

#define SFI_EIGHT_SUMS(i)                                                                                       \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), "+f"(sums[i + 4]), "+f"(sums[i + 5]), \
      "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define SFI_SIXTEEN_SUMS(i) SFI_EIGHT_SUMS(i), SFI_EIGHT_SUMS(i + 8)
#define SFI_OPERANDS "r"(rows.x), "r"(rows.y), "r"(rows.z), "r"(rows.w), "l"(columns)
#define SFI_FIRST_SIXTEEN "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define SFI_SECOND_SIXTEEN "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"

// The block has kRows rows. Sums are laid out as a WarpgroupTile's. With kOverlaps two steps are widened while the two
// before are multiplied. That takes eight more registers, without which the compiler would run each product alone.
template <typename Element, int kRows, int kTokens, bool kOverlaps>
class WideningTile {
 public:
  static constexpr int kSums = kTokens / 2;

  // The lane's two rows of the block, which are a multiple of 8 apart.
  __device__ WideningTile(int upper_row, int lower_row)
      : row_(upper_row), distance_(lower_row - upper_row), line_offset_(Kept(CodeLineOffset<Element>(upper_row))) {}

  // Multiplies the next `lines` stages from `at` on. kOneSlot says that LineScales has only one. With kFences the input
  // may have come by CopyAsync.
  template <bool kOneSlot, bool kFences>
  __device__ __forceinline__ void Add(const WeightMatrix& weights, const LineRing& ring, uint32_t stages,
                                      LineRing::Barriers& barriers, int32_t lines, RingPlace& at) {
    int32_t earlier = -1;
    const auto release_earlier = [&] {
      if (earlier >= 0 && Lane() == 0) barriers.emptied[earlier].Arrive();
    };
    PinSums();
#pragma unroll 1
    for (int32_t line = 0; line < lines; ++line) {
      barriers.filled[at.stage].Wait(at.parity);
      if constexpr (kFences) PublishToProducts();
      AddLine<kOneSlot>(weights, ring, __shfl_sync(kAllLanes, stages + at.stage * ring.stage_bytes, 0),
                        release_earlier);
      earlier = at.stage;
      at.Advance(ring.num_stages);
    }
    if constexpr (kHasWarpgroups) asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    release_earlier();
    PinSums();
  }

  float sums[kSums] = {};

 private:
  static constexpr int kStepColumns = 16;

  // See WarpgroupTile::Pin.
  __device__ __forceinline__ void PinSums() {
#pragma unroll
    for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
  }

  // The last products still run on return. `release_earlier` is called once those of the line before have ended.
  template <bool kOneSlot, typename Release>
  __device__ __forceinline__ void AddLine(const WeightMatrix& weights, const LineRing& ring, uint32_t stage,
                                          Release release_earlier) {
    const auto load_scale = [&](int half, int step) {
      const uint32_t slot = kOneSlot ? 0 : step * kStepColumns >> LineScales<Element>::ColumnShift(weights);
      const auto bits = LoadShared<uint32_t>(stage + ring.scales_offset + (slot * kRows + row_ + half * distance_) * 4);
      return kIsInt4<Element> ? bits : WideningFactor(__uint_as_float(bits));
    };
    uint32_t scales[2][2];  // [half][step]
    const uint32_t line = stage + ring.weights_offset + line_offset_;
#pragma unroll
    for (int step = 0; step < kCodeLineColumns / kStepColumns; step += 2) {
      uint4 pairs[2];  // [half]: two of each step
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (!kOneSlot || step == 0) {
          scales[half][0] = load_scale(half, step);
          scales[half][1] = kOneSlot ? scales[half][0] : load_scale(half, step + 1);
        }
        pairs[half] = WidenTwoSteps(line + half * distance_ * kCodeLineBytes<Element>, step, scales[half]);
        asm volatile("" : "+r"(pairs[half].x), "+r"(pairs[half].y), "+r"(pairs[half].z), "+r"(pairs[half].w));
      }
      const auto input = [&](int next) { return DescribeLines(stage + step / 4 * ring.panel_bytes, step % 4 + next); };
      BeginProducts();
      Start({pairs[0].x, pairs[1].x, pairs[0].y, pairs[1].y}, input(0));
      Start({pairs[0].z, pairs[1].z, pairs[0].w, pairs[1].w}, input(1));
      WaitForProducts<kOverlaps ? 1 : 0>();
      if (step == 0) release_earlier();
    }
  }

  // A row's four lanes read the same codes, and each widens one pair of every eight.
  __device__ __forceinline__ static uint4 WidenTwoSteps(uint32_t line, int step, const uint32_t (&scales)[2]) {
    const uint32_t pair = Lane() % 4;
    if constexpr (kIsInt4<Element>) {
      const auto words = LoadShared<uint4>(line ^ step * 8);
      return {WidenInt4Pair(words.x, pair, scales[0]), WidenInt4Pair(words.y, pair, scales[0]),
              WidenInt4Pair(words.z, pair, scales[1]), WidenInt4Pair(words.w, pair, scales[1])};
    } else {
      const auto first = LoadShared<uint4>(line ^ step * 16);
      const auto second = LoadShared<uint4>(line ^ (step + 1) * 16);
      const auto widen = [pair](uint2 codes, uint32_t factor) {
        return WidenFp8Pair(ExtendBytePair(codes, pair), factor);
      };
      return {widen({first.x, first.y}, scales[0]), widen({first.z, first.w}, scales[0]),
              widen({second.x, second.y}, scales[1]), widen({second.z, second.w}, scales[1])};
    }
  }

  __device__ __forceinline__ void Start(uint4 rows, uint64_t columns) {
    if constexpr (kHasWarpgroups && kTokens == 32) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.bf16.bf16 {" SFI_FIRST_SIXTEEN
                   "}, {%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                   : SFI_SIXTEEN_SUMS(0)
                   : SFI_OPERANDS);
    } else if constexpr (kHasWarpgroups && kTokens == 64) {
      asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16 {" SFI_FIRST_SIXTEEN ", " SFI_SECOND_SIXTEEN
                   "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                   : SFI_SIXTEEN_SUMS(0), SFI_SIXTEEN_SUMS(16)
                   : SFI_OPERANDS);
    } else if constexpr (kHasWarpgroups) {
      static_assert(kTokens == 128);
      asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {" SFI_FIRST_SIXTEEN ", " SFI_SECOND_SIXTEEN
                   ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, "
                   "%51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63}, {%64, %65, %66, %67}, %68, 1, 1, "
                   "1, 0;"
                   : SFI_SIXTEEN_SUMS(0), SFI_SIXTEEN_SUMS(16), SFI_SIXTEEN_SUMS(32), SFI_SIXTEEN_SUMS(48)
                   : SFI_OPERANDS);
    }
  }

  int row_;
  int distance_;
  uint32_t line_offset_;
};

#undef SFI_SECOND_SIXTEEN
#undef SFI_FIRST_SIXTEEN
#undef SFI_OPERANDS
#undef SFI_SIXTEEN_SUMS
#undef SFI_EIGHT_SUMS

}  // namespace sfi::cuda
