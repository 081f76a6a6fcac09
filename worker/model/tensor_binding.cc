#include "worker/model/tensor_binding.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status_macros.h"
#include "worker/model/tensor_list.h"

namespace sfi {
namespace {

using Tensors = std::map<std::string, StoredTensor>;

struct StoredMatrix {
  StoredType type;
  const std::byte* data;
  std::span<const std::byte> file;
};

absl::StatusOr<StoredType> TypeOf(const std::string& name, const std::string& dtype, bool may_be_fp8) {
  if (dtype == "BF16") return StoredType::kBf16;
  if (dtype == "F16") return StoredType::kFp16;
  if (dtype == "F32") return StoredType::kFp32;
  if (dtype == "F8_E4M3" && may_be_fp8) return StoredType::kFp8;
  return absl::InvalidArgumentError(
      absl::StrCat(name, " is stored as ", dtype,
                   "; only BF16, F16 and F32 are supported, and F8_E4M3 for the layers' projections if config.json has "
                   "an fp8 quantization_config"));
}

class Binder {
 public:
  Binder(const ModelConfig& config, const Tensors& stored)
      : config_(config), stored_(stored), prefixes_(config.tensor_prefixes.front()) {
    for (const TensorPrefixes& prefixes : config.tensor_prefixes) {
      if (stored.contains(prefixes.Apply(kEmbeddingName))) prefixes_ = prefixes;
    }
  }

  absl::Status Bind(const NamedTensor& named) {
    const StoredPlace& own = named;
    StoredPlace place = named.stacked && stored_.contains(prefixes_.Apply(named.stacked->name)) ? *named.stacked : own;
    place.name = prefixes_.Apply(place.name);
    if (named.name == kLmHeadName && config_.head_is_optional && !stored_.contains(place.name)) {
      *named.tensor = {};
      return absl::OkStatus();
    }
    SFI_ASSIGN_OR_RETURN(const StoredMatrix matrix, Take(place.name, place.shape, place.expert, named.may_be_fp8));
    WeightTensor& tensor = *named.tensor;
    tensor.type = matrix.type;
    tensor.data = matrix.data;
    tensor.file = matrix.file;
    tensor.first_row = place.first_row;
    if (!tensor.is_fp8()) return absl::OkStatus();

    std::vector<int64_t> blocks = place.shape;
    for (int64_t& size : std::span(blocks).last(2)) size = CeilDiv(size, kScaleBlock);
    SFI_ASSIGN_OR_RETURN(const StoredMatrix scales,
                         Take(place.name + kScalesSuffix, blocks, place.expert, /*may_be_fp8=*/false));
    tensor.scale_type = scales.type;
    tensor.scales = scales.data;
    return absl::OkStatus();
  }

  absl::Status RefuseLeftovers() const {
    std::vector<std::string> names;
    for (const auto& [name, tensor] : stored_) {
      // Some checkpoints store what follows from the rest: a copy of tied embeddings, or the rotary frequencies.
      const bool redundant = name == prefixes_.Apply(kLmHeadName) || name.ends_with(".rotary_emb.inv_freq");
      const auto begins_name = [&name](const std::string& prefix) { return name.starts_with(prefix); };
      if (!redundant && std::ranges::none_of(config_.unused_prefixes, begins_name) && !taken_.contains(&tensor))
        names.push_back(name);
    }
    if (names.empty()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("the tensor ", names.front(), " is no part of the ",
                                                   config_.architecture, " that config.json describes (", names.size(),
                                                   " such in all)"));
  }

 private:
  // Matrix `index` of a tensor with three dimensions, or else the whole.
  absl::StatusOr<StoredMatrix> Take(const std::string& name, const std::vector<int64_t>& shape, int64_t index,
                                    bool may_be_fp8) {
    const auto found = stored_.find(name);
    if (found == stored_.end()) {
      const char* why = name.ends_with(kLmHeadName) ? ", and config.json does not set tie_word_embeddings" : "";
      return absl::InvalidArgumentError(absl::StrCat("the tensor ", name, " is missing", why));
    }
    const StoredTensor& stored = found->second;
    SFI_ASSIGN_OR_RETURN(const StoredType type, TypeOf(name, stored.dtype, may_be_fp8));
    if (stored.shape != shape) {
      return absl::InvalidArgumentError(absl::StrCat(name, " has the shape [", absl::StrJoin(stored.shape, ", "),
                                                     "], but config.json implies [", absl::StrJoin(shape, ", "), "]"));
    }
    const int64_t bytes = std::accumulate(shape.begin(), shape.end(), StoredBytes(type), std::multiplies());
    if (std::ssize(stored.bytes) != bytes) {
      return absl::DataLossError(
          absl::StrCat(name, " has ", stored.bytes.size(), " bytes, but its shape and type need ", bytes));
    }
    taken_.insert(&stored);
    return StoredMatrix{type, stored.bytes.data() + index * (bytes / shape.front()), stored.file};
  }

  const ModelConfig& config_;
  const Tensors& stored_;
  TensorPrefixes prefixes_;
  std::set<const StoredTensor*> taken_;
};

}  // namespace

absl::Status BindTensors(const ModelConfig& config, const Tensors& stored, ModelWeights& weights) {
  Binder binder(config, stored);
  for (const NamedTensor& named : ListTensors(config, weights)) SFI_RETURN_IF_ERROR(binder.Bind(named));
  return binder.RefuseLeftovers();
}

}  // namespace sfi
