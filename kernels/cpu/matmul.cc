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
constexpr int64_t kPrefetchWords = 1024;

// Writes sums[row][2 * kLanes] for one tile of activations and one panel.
template <int32_t kRows>
void MultiplyTile(const float* HWY_RESTRICT tile, int32_t rows, const uint32_t* HWY_RESTRICT panel, int64_t inputs,
                  float* HWY_RESTRICT sums) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return MultiplyTile<kRows - 1>(tile, rows, panel, inputs, sums);
  }
  Floats low_sums[kRows];
  Floats high_sums[kRows];
  SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) low_sums[row] = high_sums[row] = hn::Zero(kFloats);
  for (int64_t input = 0; input < inputs; ++input, panel += kLanes, tile += kRows) {
    __builtin_prefetch(panel + kPrefetchWords, /*rw=*/0, /*locality=*/2);
    const Words words = hn::Load(kWords, panel);
    const Floats low = LowHalves(words);
    const Floats high = HighHalves(words);
    SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
      const Floats activation = hn::Set(kFloats, tile[row]);
      low_sums[row] = hn::MulAdd(activation, low, low_sums[row]);
      high_sums[row] = hn::MulAdd(activation, high, high_sums[row]);
    }
  }
  SFI_UNROLL for (int32_t row = 0; row < kRows; ++row) {
    hn::Store(low_sums[row], kFloats, sums + row * (2 * kLanes));
    hn::Store(high_sums[row], kFloats, sums + row * (2 * kLanes) + kLanes);
  }
}

HWY_INLINE Floats Silu(Floats x) {
  const Floats one = hn::Set(kFloats, 1.0F);
  const Floats decay = ExpOfNonPositive(hn::Neg(hn::Abs(x)));
  return hn::Div(hn::Mul(x, hn::IfThenElse(hn::Lt(x, hn::Zero(kFloats)), decay, one)), hn::Add(one, decay));
}

HWY_INLINE void Deliver(const float* sums, int64_t count, MatMul::Mode mode, float* out) {
  const bool add = mode == MatMul::Mode::kAdd;
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    const Floats sum = hn::Load(kFloats, sums + i);
    hn::StoreU(add ? hn::Add(sum, hn::LoadU(kFloats, out + i)) : sum, kFloats, out + i);
  }
  for (; i < count; ++i) out[i] = add ? out[i] + sums[i] : sums[i];
}

}  // namespace

MatMulShape ShapeOfKernel() { return {kLanes, kTileRows}; }

void MultiplyPanels(const PackedMatrix& weights, int32_t first_panel, int32_t end_panel, const float* tiles,
                    int32_t rows, MatMul::Mode mode, float* out) {
  HWY_ALIGN float sums[kTileRows][2 * kLanes];
  for (int64_t first_row = 0; first_row < rows; first_row += kTileRows) {
    const auto tile_rows = static_cast<int32_t>(Min<int64_t>(kTileRows, rows - first_row));
    for (int32_t panel = first_panel; panel < end_panel; ++panel) {
      MultiplyTile<kTileRows>(tiles + first_row * weights.inputs(), tile_rows, weights.panel(panel), weights.inputs(),
                              &sums[0][0]);
      const int32_t first_output = panel * weights.panel_outputs();
      const int32_t count = Min(weights.panel_outputs(), weights.outputs() - first_output);
      for (int32_t row = 0; row < tile_rows; ++row) {
        float* sum = sums[row];
        if (weights.kind() == PackedMatrix::Kind::kGated) {
          hn::Store(hn::Mul(Silu(hn::Load(kFloats, sum)), hn::Load(kFloats, sum + kLanes)), kFloats, sum);
        }
        Deliver(sum, count, mode, out + (first_row + row) * weights.outputs() + first_output);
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
constexpr int64_t kTaskWords = (384 << 10) / sizeof(uint32_t);
constexpr int32_t kTasksPerThread = 4;

}  // namespace

HWY_EXPORT(ShapeOfKernel);
HWY_EXPORT(MultiplyPanels);

MatMulShape NativeMatMulShape() { return HWY_DYNAMIC_DISPATCH(ShapeOfKernel)(); }

void MatMul::Run(const PackedMatrix& weights, const float* in, int32_t rows, Mode mode, float* out) {
  if (rows == 0) return;
  const int64_t inputs = weights.inputs();
  const float* tiles = in;
  if (rows > 1) {
    if (std::ssize(tiles_) < rows * inputs) tiles_.resize(rows * inputs);
    const int32_t tile_rows = NativeMatMulShape().tile_rows;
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

  const int64_t panels = weights.num_panels();
  const int64_t wanted =
      Max<int64_t>(CeilDiv(panels * weights.panel_words(), kTaskWords), int64_t{kTasksPerThread} * threads_.size());
  const int64_t tasks = Min(RoundUp<int64_t>(wanted, threads_.size()), panels);
  threads_.ForEach(static_cast<int32_t>(tasks), [&](int32_t task) {
    const auto first = static_cast<int32_t>(panels * task / tasks);
    const auto end = static_cast<int32_t>(panels * (task + 1) / tasks);
    HWY_DYNAMIC_DISPATCH(MultiplyPanels)(weights, first, end, tiles, rows, mode, out);
  });
}

}  // namespace sfi
#endif
