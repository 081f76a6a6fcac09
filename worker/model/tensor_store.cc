#include "worker/model/tensor_store.h"

#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "worker/model/stored_values.h"

namespace sfi {
namespace {

absl::StatusOr<StoredType> TypeOf(const std::string& name, const std::string& dtype, TensorStore::Holds holds) {
  if (holds == TensorStore::Holds::kWords || holds == TensorStore::Holds::kBytes) {
    const char* wanted = holds == TensorStore::Holds::kWords ? "I32" : "U8";
    if (dtype == wanted) return StoredType::kInt4;
    return absl::InvalidArgumentError(absl::StrCat(name, " is stored as ", dtype, ", but must be ", wanted));
  }
  if (dtype == "BF16") return StoredType::kBf16;
  if (dtype == "F16") return StoredType::kFp16;
  if (dtype == "F32") return StoredType::kFp32;
  if (dtype == "F8_E4M3" && holds == TensorStore::Holds::kFloatsOrFp8) return StoredType::kFp8;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is stored as ", dtype,
                   "; only BF16, F16 and F32 are supported, and F8_E4M3 for the layers' projections if config.json has "
                   "a quantization_config for FP8"));
}

TensorStore::Shape Squeezed(TensorStore::Shape shape) {
  std::erase(shape, 1);
  return shape;
}

}  // namespace

absl::StatusOr<TensorStore::Array> TensorStore::Take(const std::string& name, Holds holds, const Shape& shape,
                                                     int64_t index) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) return absl::InvalidArgumentError(absl::StrCat("the tensor ", name, " is missing"));
  const StoredTensor& stored = found->second;
  SFI_ASSIGN_OR_RETURN(const StoredType type, TypeOf(name, stored.dtype, holds));
  if (Squeezed(stored.shape) != Squeezed(shape)) {
    return absl::InvalidArgumentError(absl::StrCat(name, " has the shape [", absl::StrJoin(stored.shape, ", "),
                                                   "], but config.json implies [", absl::StrJoin(shape, ", "), "]"));
  }
  const int64_t element_bytes = holds == Holds::kBytes   ? 1
                                : holds == Holds::kWords ? int64_t{sizeof(uint32_t)}
                                                         : StoredBits(type) / 8;
  const int64_t bytes = std::accumulate(shape.begin(), shape.end(), element_bytes, std::multiplies());
  if (std::ssize(stored.bytes) != bytes) {
    return absl::DataLossError(
        absl::StrCat(name, " has ", stored.bytes.size(), " bytes, but its shape and type need ", bytes));
  }
  taken_.insert(&stored);
  return Array{type, stored.bytes.data() + index * (bytes / shape.front()), stored.file};
}

std::vector<const TensorStore::Tensors::value_type*> TensorStore::NotTaken() const {
  std::vector<const Tensors::value_type*> left;
  for (const Tensors::value_type& entry : tensors_) {
    if (!taken_.contains(&entry.second)) left.push_back(&entry);
  }
  return left;
}

}  // namespace sfi
