#include "kernels/cpu/matmul.h"

#include <algorithm>

#include "kernels/common/host_device.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/matmul.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/simd_inl.h"

HWY_BEFORE_NAMESPACE();
namespace sfi::HWY_NAMESPACE {
namespace {

constexpr int32_t kTileRows = kHas32Registers ? 12 : 6;
constexpr int32_t kMostStreams = 4;
constexpr int64_t kPrefetchBytes = 1024;

// How many panels a tile reads side by side. Few rows wait for memory, which serves several streams faster than one.
constexpr int32_t StreamsFor(int32_t rows) {
  return rows * 6 <= kTileRows ? kMostStreams : rows * 3 <= kTileRows ? 2 : 1;
}

// Writes sums[panel][row][2 * kLanes] for one tile of activations and StreamsFor(rows) panels.
template <int32_t kRows>
void MultiplyTile(const float* HWY_RESTRICT tile, int32_t rows, const uint32_t* const* panels, int64_t panel_words,
                  float* HWY_RESTRICT sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTile<kRows - 1>(tile, rows, panels, panel_words, sums);
  }
  constexpr int32_t kStreams = StreamsFor(kRows);
  constexpr int32_t kSums = kStreams * kRows;
  Floats low_sums[kSums];
  Floats high_sums[kSums];
  SFI_UNROLL for (int32_t i = 0; i < kSums; ++i) low_sums[i] = high_sums[i] = hn::Zero(kFloats);
  for (int64_t word = 0; word < panel_words; word += kLanes, tile += kRows) {
    __builtin_prefetch(tile + kPrefetchBytes / sizeof(float));
    SFI_UNROLL for (int32_t stream = 0; stream < kStreams; ++stream) {
      __builtin_prefetch(panels[stream] + word + kPrefetchBytes / sizeof(uint32_t));
      const Words words = hn::Load(kWords, panels[stream] + word);
      const Floats low = LowHalves(words);
      const Floats high = HighHalves(words);
      SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
        const Floats activation = hn::Set(kFloats, tile[row]);
        const int32_t i = stream * kRows + row;
        low_sums[i] = hn::MulAdd(activation, low, low_sums[i]);
        high_sums[i] = hn::MulAdd(activation, high, high_sums[i]);
      }
    }
  }
  SFI_UNROLL for (int32_t i = 0; i < kSums; ++i) {
    hn::Store(low_sums[i], kFloats, sums + i * (2 * kLanes));
    hn::Store(high_sums[i], kFloats, sums + i * (2 * kLanes) + kLanes);
  }
}

HWY_INLINE Floats Silu(Floats x) {
  const Floats one = hn::Set(kFloats, 1.0F);
  const Floats decay = ExpOfNonPositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), decay, one)), hn::Add(one, decay));
}

// Takes one row's sums for one panel to that row of the output.
HWY_INLINE void Deliver(const PackedMatrix& weights, int32_t panel, float* sums, MatMul::Mode mode, float* out) {
  if (weights.kind() == PackedMatrix::Kind::kGated) {
    hn::Store(hn::Mul(Silu(hn::Load(kFloats, sums)), hn::Load(kFloats, sums + kLanes)), kFloats, sums);
  }
  const int32_t first = panel * weights.panel_outputs();
  const int32_t count = Min(weights.panel_outputs(), weights.outputs() - first);
  const bool add = mode == MatMul::Mode::kAdd;
  out += first;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats sum = hn::Load(kFloats, sums + i);
    hn::StoreU(add ? hn::Add(sum, hn::LoadU(kFloats, out + i)) : sum, kFloats, out + i);
  }
  for (; i < count; ++i) out[i] = add ? out[i] + sums[i] : sums[i];
}

}  // namespace

MatMulShape ShapeOfKernel() { return {kLanes, kTileRows, kMostStreams}; }

void MultiplyPanels(const PackedMatrix& weights, int32_t first_panel, int32_t end_panel, const float* tiles,
                    int32_t rows, MatMul::Mode mode, float* out) {
  HWY_ALIGN float sums[kTileRows][2 * kLanes];
  for (int64_t first_row = 0; first_row < rows; first_row += kTileRows) {
    const auto tile_rows = static_cast<int32_t>(Min<int64_t>(kTileRows, rows - first_row));
    const int32_t streams = StreamsFor(tile_rows);
    for (int32_t panel = first_panel; panel < end_panel; panel += streams) {
      const uint32_t* panels[kMostStreams];  // spare streams repeat the last panel
      for (int32_t i = 0; i < kMostStreams; ++i) panels[i] = weights.panel(Min(panel + i, end_panel - 1));
      MultiplyTile<kTileRows>(tiles + first_row * weights.inputs(), tile_rows, panels, weights.panel_words(), sums[0]);
      for (int32_t i = 0; i < Min(streams, end_panel - panel); ++i) {
        for (int32_t row = 0; row < tile_rows; ++row) {
          Deliver(weights, panel + i, sums[i * tile_rows + row], mode, out + (first_row + row) * weights.outputs());
        }
      }
    }
  }
}

}  // namespace sfi::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sfi {
namespace {

// A task's panels stay in the L2 cache while every tile of activations passes by.
constexpr int64_t kTaskWords = (640 << 10) / sizeof(uint32_t);

}  // namespace

HWY_EXPORT(ShapeOfKernel);
HWY_EXPORT(MultiplyPanels);

MatMulShape NativeMatMulShape() { return HWY_DYNAMIC_DISPATCH(ShapeOfKernel)(); }

void MatMul::Run(const PackedMatrix& weights, const float* in, int32_t rows, Mode mode, float* out) {
  if (rows == 0) return;
  const int64_t inputs = weights.inputs();
  const MatMulShape shape = NativeMatMulShape();
  const float* tiles = in;
  if (rows > 1) {
    if (std::ssize(tiles_) < rows * inputs) tiles_.resize(rows * inputs);
    const int32_t tile_rows = shape.tile_rows;
    threads_.ForEach(CeilDiv(rows, tile_rows), [&](int32_t tile) {
      const int64_t count = Min(tile_rows, rows - tile * tile_rows);
      const float* from = in + inputs * tile * tile_rows;
      float* to = tiles_.data() + inputs * tile * tile_rows;
      for (int64_t input = 0; input < inputs; ++input) {
        for (int64_t row = 0; row < count; ++row) *to++ = from[row * inputs + input];
      }
    });
    tiles = tiles_.data();
  }

  const int32_t panels = weights.num_panels();
  int32_t run = Min(shape.streams, CeilDiv(panels, threads_.size()));
  if (rows > shape.tile_rows)
    run = static_cast<int32_t>(std::clamp<int64_t>(kTaskWords / weights.panel_words(), 1, run));
  threads_.ForEach(CeilDiv(panels, run), [&](int32_t task) {
    HWY_DYNAMIC_DISPATCH(MultiplyPanels)(weights, task * run, Min((task + 1) * run, panels), tiles, rows, mode, out);
  });
}

}  // namespace sfi
#endif
