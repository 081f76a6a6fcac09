#pragma once

#include <cstdint>
#include <memory_resource>
#include <span>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/thread_pool.h"

namespace sfi {

// A bf16 weight matrix in the order that MatMul streams it: [panel][input][lane] words of two values each, with as
// many lanes as this CPU's vectors. One load then gives two vectors of weights for the same input.
//
// A plain panel has 2 * lanes outputs, the first half of them in the words' low halves. A gated one has `lanes`
// outputs, with the gate's weight in the low half and the up projection's in the high half.
class PackedMatrix {
 public:
  enum class Kind { kPlain, kGated };
  // Fills `out` with one row. A gated matrix has the gate's rows, then the up projection's. Called from many threads.
  using RowReader = absl::FunctionRef<void(int32_t row, std::span<uint16_t> out)>;

  PackedMatrix() = default;
  // The words stay in `memory` until that is destroyed.
  PackedMatrix(Kind kind, int32_t outputs, int32_t inputs, RowReader read_row,
               std::pmr::monotonic_buffer_resource& memory, ThreadPool& threads);

  Kind kind() const { return kind_; }
  int32_t outputs() const { return outputs_; }
  int32_t inputs() const { return inputs_; }
  int32_t panel_outputs() const { return kind_ == Kind::kGated ? lanes_ : 2 * lanes_; }
  int32_t num_panels() const { return (outputs_ + panel_outputs() - 1) / panel_outputs(); }
  int64_t panel_words() const { return int64_t{inputs_} * lanes_; }
  const uint32_t* panel(int32_t index) const { return words_ + index * panel_words(); }

  // One row of a plain matrix, as an embedding is looked up.
  void ReadRow(int32_t row, float* out) const;

 private:
  Kind kind_ = Kind::kPlain;
  int32_t outputs_ = 0;
  int32_t inputs_ = 0;
  int32_t lanes_ = 1;
  uint32_t* words_ = nullptr;
};

}  // namespace sfi
