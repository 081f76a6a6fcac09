#include "worker/model/tensor_binding.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "base/status_macros.h"
#include "kernels/common/int4.h"
#include "worker/model/stored_values.h"
#include "worker/model/tensor_list.h"
#include "worker/model/tensor_store.h"

namespace sfi {
namespace {

using Holds = TensorStore::Holds;

// The names of a 4-bit matrix's tensors, after that of its module.
struct Int4Names {
  const char* codes;
  const char* scales;
  const char* zero_points;
  const char* column_groups;
};

constexpr Int4Names kAwqAndGptqNames{".qweight", ".scales", ".qzeros", ".g_idx"};
constexpr Int4Names kPackQuantizedNames{".weight_packed", ".weight_scale", ".weight_zero_point", ".weight_g_idx"};

// A quantised checkpoint's tensors for activations and the KV cache, which we do not quantise so, or that follow from
// the config.
constexpr std::array kUnusedSuffixes = {"activation_scale", ".input_scale", ".input_zero_point",
                                        ".output_scale",    ".q_scale",     ".k_scale",
                                        ".v_scale",         ".kv_scale",    ".weight_shape"};

class Binder {
 public:
  Binder(const ModelConfig& config, const TensorStore::Tensors& stored)
      : config_(config),
        scheme_(config.quantization.scheme),
        store_(stored),
        prefixes_(config.tensor_prefixes.front()) {
    for (const TensorPrefixes& prefixes : config.tensor_prefixes) {
      if (store_.Has(prefixes.Apply(kEmbeddingName))) prefixes_ = prefixes;
    }
  }

  absl::Status Bind(const NamedTensor& named) {
    const StoredPlace& own = named;
    StoredPlace place = named.stacked && store_.Has(prefixes_.Apply(named.stacked->name)) ? *named.stacked : own;
    place.name = prefixes_.Apply(place.name);
    WeightTensor& tensor = *named.tensor;
    tensor.first_row = place.first_row;
    tensor.other_rows = place.shape.size() > 1 ? place.shape.rbegin()[1] - tensor.rows : 0;
    if (named.may_be_quantized && scheme_.format == QuantFormat::kMxfp4 && !store_.Has(place.name))
      return BindMxfp4(place, tensor);
    tensor.transposed = place.transposed;
    if (place.transposed) std::swap(place.shape[1], place.shape[2]);
    if (store_.Has(place.name)) return BindFloats(place, named.may_be_quantized && !scheme_.is_int4(), tensor);

    const std::string module = place.name.substr(0, place.name.rfind('.'));
    if (scheme_.is_int4() && place.name.ends_with(".weight") && store_.Has(module + int4_names().codes)) {
      if (named.may_be_quantized) return BindInt4(module, tensor);
      return absl::InvalidArgumentError(
          absl::StrCat(module, " is quantised, which is only supported for the projections of mixers and MLPs"));
    }
    if (named.name == kLmHeadName && config_.head_is_optional) {
      tensor = {};
      return absl::OkStatus();
    }
    const char* why = named.name == kLmHeadName ? ", and config.json does not set tie_word_embeddings" : "";
    return absl::InvalidArgumentError(absl::StrCat("the tensor ", place.name, " is missing", why));
  }

  absl::Status RefuseLeftovers() const {
    auto left = store_.NotTaken();
    std::erase_if(left, [this](const auto* entry) { return IsUnused(entry->first, entry->second); });
    if (left.empty()) return absl::OkStatus();
    return absl::InvalidArgumentError(absl::StrCat("the tensor ", left.front()->first, " is no part of the ",
                                                   config_.architecture, " that config.json describes (", left.size(),
                                                   " such in all)"));
  }

 private:
  const Int4Names& int4_names() const {
    return scheme_.format == QuantFormat::kPackQuantized ? kPackQuantizedNames : kAwqAndGptqNames;
  }

  absl::Status BindFloats(const StoredPlace& place, bool may_be_fp8, WeightTensor& tensor) {
    SFI_ASSIGN_OR_RETURN(
        const TensorStore::Array matrix,
        store_.Take(place.name, may_be_fp8 ? Holds::kFloatsOrFp8 : Holds::kFloats, place.shape, place.expert));
    tensor.type = matrix.type;
    tensor.data = matrix.data;
    tensor.file = matrix.file;
    if (!tensor.is_fp8()) return absl::OkStatus();

    tensor.scheme = scheme_;
    TensorStore::Shape blocks = place.shape;
    blocks.rbegin()[1] = CeilDiv(blocks.rbegin()[1], scheme_.block_rows);
    blocks.back() = CeilDiv(blocks.back(), scheme_.block_columns);
    // Under either name, a scale multiplies.
    const bool is_plain = config_.quantization.method == "compressed-tensors" || store_.Has(place.name + "_scale");
    return BindScales(place.name + (is_plain ? "_scale" : "_scale_inv"), blocks, place.expert, tensor);
  }

  absl::Status BindScales(const std::string& name, const TensorStore::Shape& shape, int64_t expert,
                          WeightTensor& tensor) {
    SFI_ASSIGN_OR_RETURN(const TensorStore::Array scales, store_.Take(name, Holds::kFloats, shape, expert));
    tensor.scale_type = scales.type;
    tensor.scales = scales.data;
    return absl::OkStatus();
  }

  absl::Status BindMxfp4(const StoredPlace& place, WeightTensor& tensor) {
    TensorStore::Shape shape = place.shape;
    shape.back() /= kMxfp4Group;
    SFI_ASSIGN_OR_RETURN(const TensorStore::Array scales,
                         store_.Take(place.name + "_scales", Holds::kBytes, shape, place.expert));
    shape.push_back(kMxfp4Group / 2);
    SFI_ASSIGN_OR_RETURN(const TensorStore::Array codes,
                         store_.Take(place.name + "_blocks", Holds::kBytes, shape, place.expert));
    tensor.type = codes.type;
    tensor.data = codes.data;
    tensor.file = codes.file;
    tensor.scheme = scheme_;
    tensor.scales = scales.data;
    return absl::OkStatus();
  }

  // int4_tensor.cc has a table of these shapes.
  absl::Status BindInt4(const std::string& module, WeightTensor& tensor) {
    using Shape = TensorStore::Shape;
    const int64_t rows = tensor.stored_rows();
    const int64_t columns = tensor.stored_columns();
    const int64_t groups = CeilDiv(columns, scheme_.block_columns);
    const bool by_row = scheme_.format == QuantFormat::kPackQuantized;
    const auto oriented = [by_row](int64_t down, int64_t across) {
      return by_row ? Shape{down, across} : Shape{across, down};
    };
    const Shape words = scheme_.format == QuantFormat::kAwq ? oriented(rows / kInt4WordColumns, columns)
                                                            : oriented(rows, columns / kInt4WordColumns);
    SFI_ASSIGN_OR_RETURN(const TensorStore::Array codes,
                         store_.Take(module + int4_names().codes, Holds::kWords, words));
    tensor.type = codes.type;
    tensor.data = codes.data;
    tensor.file = codes.file;
    tensor.scheme = scheme_;
    SFI_RETURN_IF_ERROR(BindScales(module + int4_names().scales, oriented(rows, groups), 0, tensor));
    if (scheme_.has_zero_points) {
      SFI_ASSIGN_OR_RETURN(
          const TensorStore::Array zero_points,
          store_.Take(module + int4_names().zero_points, Holds::kWords, oriented(rows / kInt4WordColumns, groups)));
      tensor.zero_points = zero_points.data;
    }
    return BindColumnGroups(module + int4_names().column_groups, groups, tensor);
  }

  // GPTQ stores these even where they follow from the group size.
  absl::Status BindColumnGroups(const std::string& name, int64_t groups, WeightTensor& tensor) {
    if (!scheme_.act_order && !store_.Has(name)) return absl::OkStatus();
    SFI_ASSIGN_OR_RETURN(const TensorStore::Array array, store_.Take(name, Holds::kWords, {tensor.columns}));
    for (int64_t column = 0; column < tensor.columns; ++column) {
      const auto group = LoadUnaligned<int32_t>(array.data, column);
      if (group < 0 || group >= groups) {
        return absl::DataLossError(absl::StrCat(name, " names the group ", group, ", and there are ", groups));
      }
      if (!scheme_.act_order && group != column / scheme_.block_columns) {
        return absl::InvalidArgumentError(absl::StrCat(
            name, " has groups in activation order, but config.json does not say so with desc_act or actorder"));
      }
    }
    tensor.column_groups = array.data;
    return absl::OkStatus();
  }

  bool IsUnused(const std::string& name, const StoredTensor& tensor) const {
    // Some checkpoints store what follows from the rest: a copy of tied embeddings, or the rotary frequencies.
    if (name == prefixes_.Apply(kLmHeadName) || name.ends_with(".rotary_emb.inv_freq")) return true;
    if (std::ranges::any_of(config_.unused_prefixes,
                            [&](const std::string& start) { return name.starts_with(start); })) {
      return true;
    }
    if (config_.quantization.method.empty()) return false;
    if (std::ranges::any_of(kUnusedSuffixes, [&](const char* end) { return name.ends_with(end); })) return true;
    // Symmetric GPTQ stores zero points of 8. Older tools also store zeros for a bias or zero point that is not there.
    if (name.ends_with(".qzeros")) return scheme_.is_int4() && !scheme_.has_zero_points;
    return (name.ends_with(".bias") || name.ends_with("_zero_point")) &&
           std::ranges::all_of(tensor.bytes, [](std::byte byte) { return byte == std::byte{0}; });
  }

  const ModelConfig& config_;
  const QuantScheme& scheme_;
  TensorStore store_;
  TensorPrefixes prefixes_;
};

}  // namespace

absl::Status BindTensors(const ModelConfig& config, const TensorStore::Tensors& stored, ModelWeights& weights) {
  Binder binder(config, stored);
  for (const NamedTensor& named : ListTensors(config, weights)) SFI_RETURN_IF_ERROR(binder.Bind(named));
  return binder.RefuseLeftovers();
}

}  // namespace sfi
