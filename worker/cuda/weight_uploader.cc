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
#include "worker/model/int4_tensor.h"

namespace sfi::cuda {
namespace {

constexpr int64_t kAlignment = 256;
constexpr int64_t kPieceElements = int64_t{2} << 20U;

static_assert(kLeastScaleColumns == kScaledVectorColumns);

int16_t Log2(int64_t power) { return static_cast<int16_t>(std::countr_zero(static_cast<uint64_t>(power))); }

int64_t CommonBlockColumns(const TensorParts& parts) {
  int64_t columns = kWholeAxis;
  for (const WeightTensor& part : parts) columns = std::gcd(columns, part.scale_block_columns());
  return columns;
}

// The largest blocks that have one scale each in all the parts, without their values.
ScaleGrid CommonGrid(const TensorParts& parts) {
  int64_t rows = kFp8Block;
  for (const WeightTensor& part : parts) rows = std::gcd(std::gcd(rows, part.scale_block_rows()), part.rows);
  const int64_t columns = CommonBlockColumns(parts);
  return {.across = static_cast<int32_t>(CeilDiv(parts.front().columns, columns)),
          .row_shift = Log2(rows),
          .column_shift = Log2(columns)};
}

// One product has one input, so its parts must agree on the order of their columns.
std::optional<std::vector<int32_t>> CommonOrder(const TensorParts& parts) {
  std::optional<std::vector<int32_t>> order = ColumnsByGroup(parts.front());
  const auto agrees = [&order](const WeightTensor& part) { return ColumnsByGroup(part) == order; };
  if (!std::all_of(parts.begin() + 1, parts.end(), agrees)) return std::nullopt;
  return order;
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

int64_t CountElements(const TensorParts& parts) {
  return std::transform_reduce(parts.begin(), parts.end(), int64_t{0}, std::plus(), std::mem_fn(&WeightTensor::size));
}

// The parts' matrix, without its arrays.
WeightMatrix ShapeOf(const TensorParts& parts) {
  const auto inputs = static_cast<int32_t>(parts.front().columns);
  return {nullptr, static_cast<int32_t>(CountElements(parts) / inputs), inputs};
}

}  // namespace

WeightUploader::WeightUploader(std::byte* target, int64_t total_bytes, LoadProgressCallback on_progress)
    : target_(target), total_bytes_(total_bytes), on_progress_(std::move(on_progress)) {}

WeightUploader::~WeightUploader() {
  SFI_CUDA_CHECK(cudaStreamSynchronize(stream_.get()));
  if (target_ != nullptr) Report(target_ + total_bytes_);
}

const Bf16* WeightUploader::Vector(const TensorParts& parts) {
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

WeightMatrix WeightUploader::Matrix(const TensorParts& parts) {
  if (std::ranges::all_of(parts, &WeightTensor::suits_gpu_kernels)) {
    if (parts.front().is_fp8()) return Fp8Matrix(parts);
    if (const auto order = CommonOrder(parts)) return Int4Matrix(parts, *order);
  }
  return Bf16Matrix(parts);
}

WeightMatrix WeightUploader::Bf16Matrix(const TensorParts& parts) {
  WeightMatrix matrix = ShapeOf(parts);
  matrix.data = Vector(parts);
  return matrix;
}

WeightMatrix WeightUploader::Fp8Matrix(const TensorParts& parts) {
  WeightMatrix matrix = ShapeOf(parts);
  const ScaleGrid grid = CommonGrid(parts);
  Fp8* const start = Reserve<Fp8>(matrix.size() + kFp8Overrun);
  auto* const scales = Reserve<float>(int64_t{matrix.outputs >> grid.row_shift} * grid.across);
  if (start == nullptr) return matrix;
  std::vector<float> values;
  Fp8* next = start;
  for (const WeightTensor& part : parts) {
    const size_t first_scale = values.size();
    AppendScales(part, grid, values);
    if (!Copy(part, std::exchange(next, next + part.size()))) values[first_scale] = NAN;  // see WidenWeights
  }
  Send(scales, std::as_bytes(NextBuffer().Copy<float>(values)));
  matrix.data = start;
  matrix.scales = grid;
  matrix.scales.values = scales;
  return matrix;
}

WeightMatrix WeightUploader::Int4Matrix(const TensorParts& parts, std::span<const int32_t> order) {
  WeightMatrix matrix = ShapeOf(parts);
  const int64_t group_columns = CommonBlockColumns(parts);
  const int64_t row_words = Int4RowWords(matrix.inputs);
  const int64_t across = Int4RowGroups(matrix.inputs, group_columns);
  auto* codes = Reserve<uint32_t>(matrix.outputs * row_words);
  auto* groups = Reserve<Int4Group>(matrix.outputs * across);
  auto* const input_order = Reserve<int32_t>(std::ssize(order));
  if (codes == nullptr) return matrix;
  matrix.data = codes;
  matrix.groups = {groups, static_cast<int32_t>(across), Log2(group_columns),
                   parts.front().scheme.format == QuantFormat::kMxfp4};
  if (!order.empty()) {
    Send(input_order, std::as_bytes(NextBuffer().Copy<int32_t>(order)));
    matrix.input_order = input_order;
  }

  const int64_t piece_rows = RoundUp<int64_t>(CeilDiv<int64_t>(kPieceElements, matrix.inputs), 128);
  for (const WeightTensor& part : parts) {
    for (int64_t row = 0; row < part.rows; row += piece_rows) {
      const WeightTensor piece = part.Rows(row, std::min(piece_rows, part.rows - row));
      const std::span words = NextBuffer().Allocate<uint32_t>(piece.rows * (row_words + across));
      const std::span own_codes = words.first(piece.rows * row_words);
      const std::span own_groups = words.last(piece.rows * across);
      ReadInt4Codes(piece, order, own_codes);
      ReadInt4Groups(piece, order, group_columns, own_groups);
      Send(std::exchange(codes, codes + own_codes.size()), std::as_bytes(own_codes));
      Send(std::exchange(groups, groups + own_groups.size()), std::as_bytes(own_groups));
    }
    ReleasePages(part);
    Report(codes);
  }
  return matrix;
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
               {tensor.random_key, tensor.size(), tensor.addend, tensor.is_fp8(), first, tensor.columns,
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
