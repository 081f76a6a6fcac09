#pragma once

#include <cstdint>
#include <vector>

#include "kernels/cpu/packed_matrix.h"
#include "kernels/cpu/thread_pool.h"

namespace sfi {

// How the kernel for this CPU is blocked.
struct MatMulShape {
  int32_t lanes;
  int32_t tile_rows;  // rows of activations whose sums fit in registers together
  int32_t streams;    // panels that a single row reads side by side
};

MatMulShape NativeMatMulShape();

// Products of float activations [rows][inputs] with bf16 weights, giving [rows][outputs]. A gated matrix gives
// SiLU(gate) * up. A row's result does not depend on the other rows or on the number of threads.
class MatMul {
 public:
  enum class Mode { kAssign, kAdd };

  explicit MatMul(ThreadPool& threads) : threads_(threads) {}

  void Run(const PackedMatrix& weights, const float* in, int32_t rows, Mode mode, float* out);

 private:
  ThreadPool& threads_;
  std::vector<float> tiles_;  // the activations as [tile][input][row of the tile]
};

}  // namespace sfi
