#include "kernels/cpu/packed_matrix.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/bf16.h"
#include "kernels/cpu/matmul.h"

namespace sfi {

PackedMatrix::PackedMatrix(Kind kind, int32_t outputs, int32_t inputs, RowReader read_row,
                           std::pmr::monotonic_buffer_resource& memory, ThreadPool& threads)
    : kind_(kind), outputs_(outputs), inputs_(inputs), lanes_(NativeMatMulShape().lanes) {
  words_ = static_cast<uint32_t*>(memory.allocate(num_panels() * panel_words() * sizeof(uint32_t), /*alignment=*/64));
  threads.ForEach(num_panels(), [&](int32_t index) {
    std::vector<uint16_t> low(inputs);
    std::vector<uint16_t> high(inputs);
    const auto read = [&](bool exists, int32_t row, std::vector<uint16_t>& out) {
      if (exists) return read_row(row, out);
      std::ranges::fill(out, 0);
    };
    for (int32_t lane = 0; lane < lanes_; ++lane) {
      const int32_t row = index * panel_outputs() + lane;
      read(row < outputs, row, low);
      if (kind == Kind::kGated) {
        read(row < outputs, outputs + row, high);
      } else {
        read(row + lanes_ < outputs, row + lanes_, high);
      }
      uint32_t* words = words_ + index * panel_words() + lane;
      const int64_t stride = lanes_;
      for (size_t input = 0; input < low.size(); ++input) {
        words[input * stride] = low[input] | uint32_t{high[input]} << 16U;
      }
    }
  });
}

void PackedMatrix::ReadRow(int32_t row, float* out) const {
  const uint32_t* words = panel(row / panel_outputs()) + row % lanes_;
  const uint32_t shift = row % panel_outputs() < lanes_ ? 0 : 16;
  for (int64_t input = 0; input < inputs_; ++input) {
    out[input] = Bf16ToFloat(static_cast<uint16_t>(words[input * lanes_] >> shift));
  }
}

}  // namespace sfi
