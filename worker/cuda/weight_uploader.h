#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cuda/weight_matrix.h"
#include "worker/cuda/resources.h"
#include "worker/model/joined_layer.h"

namespace sfi::cuda {

// Places arrays one after another in a single allocation. Tensors stream through two small pinned buffers, so reading a
// piece overlaps the copy of the one before. All have arrived once it is destroyed.
class WeightUploader {
 public:
  // Reads nothing, and only counts the bytes.
  WeightUploader() = default;
  WeightUploader(std::byte* target, int64_t total_bytes, LoadProgressCallback on_progress);
  ~WeightUploader();
  WeightUploader(const WeightUploader&) = delete;
  WeightUploader& operator=(const WeightUploader&) = delete;

  // In bf16. Null if the parts have no elements.
  const Bf16* Vector(const TensorParts& parts);
  // Likewise, for a vector that must not be rounded.
  const float* Floats(const WeightTensor& vector);
  // The parts, one below the other. It stays quantised if they all are, and their scales suit the kernels.
  WeightMatrix Matrix(const TensorParts& parts);
  WeightMatrix Bf16Matrix(const TensorParts& parts);

  int64_t placed_bytes() const { return placed_bytes_; }

 private:
  struct Buffer {
    PinnedArena memory;
    Event copied = CreateEvent();
  };

  WeightMatrix Fp8Matrix(const TensorParts& parts);
  WeightMatrix Int4Matrix(const TensorParts& parts, std::span<const int32_t> order);
  // Null while counting.
  template <typename T>
  T* Reserve(int64_t count);
  // False if the tensor is FP8 and holds a NaN.
  template <typename Element>
  bool Copy(const WeightTensor& tensor, Element* target);
  PinnedArena& NextBuffer();
  void Send(void* target, std::span<const std::byte> piece);
  void Report(const void* copied_up_to) const;

  std::byte* target_ = nullptr;
  int64_t total_bytes_ = 0;
  int64_t placed_bytes_ = 0;
  LoadProgressCallback on_progress_;
  Stream stream_ = CreateStream();
  std::array<Buffer, 2> buffers_;
};

}  // namespace sfi::cuda
