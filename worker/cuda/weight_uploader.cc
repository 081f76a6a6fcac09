#include "worker/cuda/weight_uploader.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>

#include "kernels/cuda/memory_ops.h"

namespace sfi::cuda {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kPieceElements = int64_t{2} << 20U;

// The largest blocks that have one scale each in all the parts, without their values.
std::optional<ScaleGrid> CommonGrid(const WeightUploader::Parts& parts) {
  const int64_t inputs = parts.front().columns;
  int64_t rows = kScaleBlock;
  int64_t columns = kScaleBlock;
  for (const WeightTensor& part : parts) {
    if (!part.is_fp8()) return std::nullopt;
    rows = std::gcd(std::gcd(rows, part.scale_block_rows()), part.rows);
    columns = std::gcd(columns, part.scale_block_columns());
  }
  if (std::gcd(columns, inputs) % kFp8VectorColumns != 0) return std::nullopt;
  return ScaleGrid{.across = static_cast<int32_t>(CeilDiv(inputs, columns)),
                   .row_shift = static_cast<int16_t>(std::countr_zero(static_cast<uint64_t>(rows))),
                   .column_shift = static_cast<int16_t>(std::countr_zero(static_cast<uint64_t>(columns)))};
}

void AppendScales(const WeightTensor& part, const ScaleGrid& grid, std::vector<float>& values) {
  const BlockScales scales = ReadScales(part);
  for (int64_t row = 0; row < part.rows; row += int64_t{1} << grid.row_shift) {
    for (int64_t block = 0; block < grid.across; ++block) values.push_back(scales.At(row, block << grid.column_shift));
  }
}

bool HasNan(std::span<const Fp8> codes) {
  return std::memchr(codes.data(), 0x7F, codes.size()) != nullptr ||
         std::memchr(codes.data(), 0xFF, codes.size()) != nullptr;
}

int64_t CountElements(const WeightUploader::Parts& parts) {
  return std::transform_reduce(parts.begin(), parts.end(), int64_t{0}, std::plus(), std::mem_fn(&WeightTensor::size));
}

}  // namespace

WeightUploader::WeightUploader(std::byte* target, int64_t total_bytes, LoadProgressCallback on_progress)
    : target_(target), total_bytes_(total_bytes), on_progress_(std::move(on_progress)) {}

WeightUploader::~WeightUploader() {
  SFI_CUDA_CHECK(cudaStreamSynchronize(stream_.get()));
  if (target_ != nullptr) Report(target_ + total_bytes_);
}

const Bf16* WeightUploader::Vector(const Parts& parts) {
  const int64_t size = CountElements(parts);
  Bf16* const start = Reserve<Bf16>(size);
  if (start == nullptr || size == 0) return nullptr;
  Bf16* next = start;
  for (const WeightTensor& part : parts) Copy(part, std::exchange(next, next + part.size()));
  return start;
}

const float* WeightUploader::Floats(const WeightTensor& vector) {
  auto* const start = Reserve<float>(vector.size());
  if (start == nullptr || vector.size() == 0) return nullptr;
  Send(start, std::as_bytes(NextBuffer().Copy<float>(ReadAsFloats(vector))));
  return start;
}

WeightMatrix WeightUploader::Matrix(const Parts& parts) {
  const auto inputs = static_cast<int32_t>(parts.front().columns);
  const auto outputs = static_cast<int32_t>(CountElements(parts) / inputs);
  std::optional<ScaleGrid> grid = CommonGrid(parts);
  if (!grid) return {Vector(parts), outputs, inputs};

  Fp8* const start = Reserve<Fp8>(CountElements(parts));
  auto* const scales = Reserve<float>(int64_t{outputs >> grid->row_shift} * grid->across);
  if (start == nullptr) return {nullptr, outputs, inputs};
  std::vector<float> values;
  Fp8* next = start;
  for (const WeightTensor& part : parts) {
    const size_t first_scale = values.size();
    AppendScales(part, *grid, values);
    if (!Copy(part, std::exchange(next, next + part.size()))) values[first_scale] = NAN;  // see WidenWeights
  }
  Send(scales, std::as_bytes(NextBuffer().Copy<float>(values)));
  grid->values = scales;
  return {start, outputs, inputs, *grid};
}

template <typename T>
T* WeightUploader::Reserve(int64_t count) {
  const int64_t offset = std::exchange(placed_bytes_, placed_bytes_ + RoundUp(count * int64_t{sizeof(T)}, kAlignment));
  return target_ != nullptr ? reinterpret_cast<T*>(target_ + offset) : nullptr;
}

template <typename Element>
bool WeightUploader::Copy(const WeightTensor& tensor, Element* target) {
  if (tensor.size() == 0) return true;
  bool is_sound = true;
  if (tensor.type == StoredType::kRandom || tensor.type == StoredType::kRandomFp8) {
    const int64_t first = tensor.first_row * tensor.stored_columns() + tensor.first_column;
    FillRandom(target,
               {tensor.random_key, tensor.size(), tensor.random_center, tensor.is_fp8(), first, tensor.columns,
                tensor.stored_columns()},
               stream_.get());
  } else {
    for (int64_t first = 0; first < tensor.size(); first += kPieceElements) {
      const std::span piece = NextBuffer().Allocate<Element>(std::min(tensor.size() - first, kPieceElements));
      if constexpr (std::is_same_v<Element, Fp8>) {
        ReadAsFp8(tensor, first, piece);
        is_sound = is_sound && !HasNan(piece);
      } else {
        ReadAsBf16(tensor, first, piece);
      }
      Send(target + first, std::as_bytes(piece));
    }
    ReleasePages(tensor);
  }
  Report(target + tensor.size());
  return is_sound;
}

PinnedArena& WeightUploader::NextBuffer() {
  std::swap(buffers_[0], buffers_[1]);
  SFI_CUDA_CHECK(cudaEventSynchronize(buffers_[0].copied.get()));
  buffers_[0].memory.Reset();
  return buffers_[0].memory;
}

void WeightUploader::Send(void* target, std::span<const std::byte> piece) {
  SFI_CUDA_CHECK(cudaMemcpyAsync(target, piece.data(), piece.size(), cudaMemcpyHostToDevice, stream_.get()));
  SFI_CUDA_CHECK(cudaEventRecord(buffers_[0].copied.get(), stream_.get()));
}

void WeightUploader::Report(const void* copied_up_to) const {
  if (on_progress_) on_progress_(static_cast<const std::byte*>(copied_up_to) - target_, total_bytes_);
}

}  // namespace sfi::cuda
