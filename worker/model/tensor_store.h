#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/safetensors.h"
#include "worker/model/weight_tensor.h"

namespace sfi {

// Hands out a checkpoint's tensors by name, once their type, shape and size have been checked, and notes which.
class TensorStore {
 public:
  using Tensors = std::map<std::string, StoredTensor>;
  using Shape = std::vector<int64_t>;

  enum class Holds : uint8_t { kFloats, kFloatsOrFp8, kWords, kBytes };

  struct Array {
    StoredType type;  // kInt4 for words and bytes, whatever they hold
    const std::byte* data;
    std::span<const std::byte> file;
  };

  // Keeps the reference.
  explicit TensorStore(const Tensors& tensors) : tensors_(tensors) {}

  bool Has(const std::string& name) const { return tensors_.contains(name); }
  // Entry `index` along the first dimension, which for 0 is also the whole. Dimensions of 1 are not compared.
  absl::StatusOr<Array> Take(const std::string& name, Holds holds, const Shape& shape, int64_t index = 0);
  std::vector<const Tensors::value_type*> NotTaken() const;

 private:
  const Tensors& tensors_;
  std::set<const StoredTensor*> taken_;
};

}  // namespace sfi
