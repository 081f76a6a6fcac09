#include "worker/model/quantization_config.h"

#include <algorithm>
#include <iterator>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "base/status_macros.h"
#include "kernels/common/int4.h"
#include "worker/model/module_set.h"

namespace sfi {
namespace {

constexpr int32_t kGroupMultiple = 16;

// The words complete "the checkpoint is quantised with".
template <typename... Parts>
absl::Status Unsupported(const Parts&... words) {
  return absl::UnimplementedError(absl::StrCat(words...));
}

// Each tool has had several names for some of its keys.
const char* FirstPresent(const ConfigFields& fields, std::initializer_list<const char*> keys) {
  const auto* found = std::ranges::find_if(keys, [&](const char* key) { return fields.Has(key); });
  return found != keys.end() ? *found : *keys.begin();
}

absl::Status AppendModules(const ConfigFields& fields, const char* key, std::vector<std::string>& modules) {
  SFI_ASSIGN_OR_RETURN(const std::vector<std::string> listed, fields.Strings(key));
  std::ranges::copy(listed, std::back_inserter(modules));
  return absl::OkStatus();
}

absl::StatusOr<QuantScheme> ReadInt4Groups(const ConfigFields& fields, QuantFormat format, const std::string& method) {
  SFI_ASSIGN_OR_RETURN(const double bits, fields.Number(FirstPresent(fields, {"bits", "w_bit", "num_bits"}), 4));
  if (bits != 4) return Unsupported(method, " at ", bits, " bits");
  const char* group_key = FirstPresent(fields, {"group_size", "q_group_size"});
  if (fields.Number(group_key, 0).value_or(0) == -1) return QuantScheme{format, 1, kWholeAxis};
  SFI_ASSIGN_OR_RETURN(const int32_t group, fields.Size(group_key, kMaxWidth, 128));
  if (group % kGroupMultiple != 0) return Unsupported(method, " in groups of ", group);
  return QuantScheme{format, 1, group};
}

absl::Status ReadFp8(const ConfigFields& fields, Quantization& quantization) {
  SFI_ASSIGN_OR_RETURN(const std::string format, fields.Text("fmt", "e4m3"));
  if (format != "e4m3") return Unsupported("fp8 in the format ", format);
  SFI_ASSIGN_OR_RETURN(const std::vector<int64_t> block, fields.Integers("weight_block_size"));
  if (!block.empty() && block != std::vector{kFp8Block, kFp8Block}) {
    return Unsupported("fp8 and a weight_block_size other than 128 x 128");
  }
  const int64_t size = block.empty() ? kWholeAxis : kFp8Block;
  quantization.scheme = {QuantFormat::kFp8, size, size};
  return AppendModules(fields, "ignored_layers", quantization.exempt);
}

absl::Status ReadMxfp4(const ConfigFields& /*fields*/, Quantization& quantization) {
  quantization.scheme = {QuantFormat::kMxfp4, 1, kMxfp4Group};
  return absl::OkStatus();
}

absl::Status ReadAwq(const ConfigFields& fields, Quantization& quantization) {
  SFI_ASSIGN_OR_RETURN(const std::string version, fields.Text(FirstPresent(fields, {"version", "format"}), "gemm"));
  if (absl::AsciiStrToLower(version) != "gemm") return Unsupported("awq in the version ", version);
  SFI_ASSIGN_OR_RETURN(const std::string backend, fields.Text("backend", ""));
  if (backend == "llm-awq") return Unsupported("awq for the backend llm-awq");
  SFI_ASSIGN_OR_RETURN(const bool zero_point, fields.Flag("zero_point", true));
  if (!zero_point) return Unsupported("awq without a zero_point");
  SFI_ASSIGN_OR_RETURN(quantization.scheme, ReadInt4Groups(fields, QuantFormat::kAwq, "awq"));
  quantization.scheme.has_zero_points = true;
  return absl::OkStatus();
}

// In `dynamic`, a key that begins with "-:" is a pattern of modules that stay floats. Others change modules' settings.
absl::Status ReadGptqModules(const ConfigFields& fields, Quantization& quantization) {
  SFI_ASSIGN_OR_RETURN(const bool lm_head, fields.Flag("lm_head"));
  if (lm_head) return Unsupported("gptq in lm_head too");
  SFI_ASSIGN_OR_RETURN(const ConfigFields dynamic, fields.Object("dynamic"));
  if (dynamic.empty()) return absl::OkStatus();
  for (const auto& [pattern, settings] : fields.Find("dynamic")->items()) {
    if (pattern.starts_with("-:")) {
      quantization.exempt.push_back(kPatternMark + pattern.substr(2));
    } else if (!settings.empty()) {
      return Unsupported("gptq and dynamic settings for some modules");
    }
  }
  return absl::OkStatus();
}

absl::Status ReadGptq(const ConfigFields& fields, Quantization& quantization) {
  SFI_ASSIGN_OR_RETURN(std::string format, fields.Text(FirstPresent(fields, {"checkpoint_format", "format"}), "gptq"));
  SFI_ASSIGN_OR_RETURN(const bool for_marlin, fields.Flag("is_marlin_format"));
  format = for_marlin ? "marlin" : absl::AsciiStrToLower(format);
  if (format != "gptq" && format != "gptq_v2") return Unsupported("gptq in the format ", format);
  SFI_ASSIGN_OR_RETURN(const std::string word, fields.Text("pack_dtype", "int32"));
  if (word != "int32") return Unsupported("gptq and the pack_dtype ", word);

  QuantScheme& scheme = quantization.scheme;
  SFI_ASSIGN_OR_RETURN(scheme,
                       ReadInt4Groups(fields, format == "gptq" ? QuantFormat::kGptq : QuantFormat::kGptqV2, "gptq"));
  SFI_ASSIGN_OR_RETURN(const bool symmetric, fields.Flag("sym", true));
  SFI_ASSIGN_OR_RETURN(const bool by_activations, fields.Flag("desc_act"));
  SFI_ASSIGN_OR_RETURN(const bool static_groups, fields.Flag("static_groups"));
  scheme.has_zero_points = !symmetric;
  scheme.act_order = by_activations && !static_groups && scheme.block_columns != kWholeAxis;
  return ReadGptqModules(fields, quantization);
}

absl::StatusOr<QuantScheme> ReadCompressedFp8(const ConfigFields& weights, const std::string& strategy) {
  if (strategy == "tensor") return QuantScheme{QuantFormat::kFp8, kWholeAxis, kWholeAxis};
  if (strategy == "channel") return QuantScheme{QuantFormat::kFp8, 1, kWholeAxis};
  if (strategy != "block") return Unsupported("compressed-tensors in FP8 and the strategy ", strategy);
  SFI_ASSIGN_OR_RETURN(const std::vector<int64_t> block, weights.Integers("block_structure"));
  if (block == std::vector{kFp8Block, kFp8Block}) return QuantScheme{QuantFormat::kFp8};
  return Unsupported("compressed-tensors and a block_structure other than 128 x 128");
}

absl::StatusOr<QuantScheme> ReadCompressedWeights(const ConfigFields& weights, const std::string& format) {
  SFI_ASSIGN_OR_RETURN(const std::string type, weights.Text("type", "int"));
  SFI_ASSIGN_OR_RETURN(const double bits, weights.Number("num_bits", 8));
  SFI_ASSIGN_OR_RETURN(const double group, weights.Number("group_size", 0));
  const char* implied = group > 0 ? "group" : group < 0 ? "channel" : "tensor";
  SFI_ASSIGN_OR_RETURN(const std::string strategy, weights.Text("strategy", implied));
  SFI_ASSIGN_OR_RETURN(const bool symmetric, weights.Flag("symmetric", true));
  if (type == "float" && bits == 8 && symmetric && (format == "float-quantized" || format == "naive-quantized")) {
    return ReadCompressedFp8(weights, strategy);
  }
  if (type != "int" || bits != 4 || format != "pack-quantized") {
    return Unsupported("compressed-tensors as ", type, bits, " in the format ", format);
  }
  QuantScheme scheme{QuantFormat::kPackQuantized, 1, kWholeAxis};
  if (strategy == "group") {
    SFI_ASSIGN_OR_RETURN(scheme, ReadInt4Groups(weights, scheme.format, "compressed-tensors"));
    // Its other values only ordered the calibration.
    const nlohmann::json* order = weights.Find("actorder");
    scheme.act_order = order != nullptr && (*order == "group" || *order == "dynamic" || *order == true);
  } else if (strategy != "channel") {
    return Unsupported("compressed-tensors at 4 bits and the strategy ", strategy);
  }
  scheme.has_zero_points = !symmetric;
  return scheme;
}

absl::Status ReadCompressedTensors(const ConfigFields& fields, Quantization& quantization) {
  SFI_ASSIGN_OR_RETURN(const ConfigFields transforms, fields.Object("transform_config"));
  if (!transforms.empty()) return Unsupported("compressed-tensors and a transform_config");
  SFI_ASSIGN_OR_RETURN(const ConfigFields sparsity, fields.Object("sparsity_config"));
  SFI_ASSIGN_OR_RETURN(const std::string sparse_format, sparsity.Text("format", "dense"));
  if (sparse_format != "dense") return Unsupported("compressed-tensors in the sparse format ", sparse_format);
  SFI_ASSIGN_OR_RETURN(const std::string usual_format, fields.Text("format", "dense"));
  SFI_ASSIGN_OR_RETURN(const ConfigFields groups, fields.Object("config_groups"));
  if (groups.empty()) return Unsupported("compressed-tensors without config_groups");

  for (const auto& member : fields.Find("config_groups")->items()) {
    SFI_ASSIGN_OR_RETURN(const ConfigFields group, groups.Object(member.key().c_str()));
    SFI_ASSIGN_OR_RETURN(const ConfigFields weights, group.Object("weights"));
    SFI_ASSIGN_OR_RETURN(const std::string format, group.Text("format", usual_format));
    if (weights.empty()) continue;  // it is only for activations
    SFI_ASSIGN_OR_RETURN(const QuantScheme scheme, ReadCompressedWeights(weights, format));
    if (quantization.scheme.format != QuantFormat::kNone && scheme != quantization.scheme) {
      return Unsupported("compressed-tensors and config_groups whose weights differ");
    }
    quantization.scheme = scheme;
    SFI_RETURN_IF_ERROR(AppendModules(group, "targets", quantization.targets));
  }
  if (std::ranges::count(quantization.targets, "Linear") > 0) quantization.targets.clear();
  return AppendModules(fields, "ignore", quantization.exempt);
}

// What is not supported is kUnimplemented.
absl::StatusOr<Quantization> ReadAnyMethod(const ConfigFields& top) {
  SFI_ASSIGN_OR_RETURN(const ConfigFields fields, top.Object("quantization_config"));
  Quantization quantization;
  if (fields.empty() && !top.Has("quantization")) return quantization;
  SFI_ASSIGN_OR_RETURN(quantization.method, fields.Text("quant_method", "an unnamed method"));
  const auto read = quantization.method == "fp8"                  ? ReadFp8
                    : quantization.method == "mxfp4"              ? ReadMxfp4
                    : quantization.method == "awq"                ? ReadAwq
                    : quantization.method == "gptq"               ? ReadGptq
                    : quantization.method == "compressed-tensors" ? ReadCompressedTensors
                                                                  : nullptr;
  if (read == nullptr) return Unsupported(quantization.method);
  SFI_RETURN_IF_ERROR(read(fields, quantization));
  SFI_RETURN_IF_ERROR(AppendModules(fields, "modules_to_not_convert", quantization.exempt));
  for (const std::vector<std::string>* modules : {&quantization.targets, &quantization.exempt}) {
    const absl::Status status = ModuleSet::Of(*modules).status();
    if (!status.ok()) return RefuseConfig("quantization_config: ", status.message());
  }
  return quantization;
}

}  // namespace

absl::StatusOr<Quantization> ReadQuantization(const ConfigFields& top) {
  absl::StatusOr<Quantization> quantization = ReadAnyMethod(top);
  if (!absl::IsUnimplemented(quantization.status())) return quantization;
  return RefuseConfig("the checkpoint is quantised with ", quantization.status().message(),
                      " (quantization_config), which is not supported; use a release in bf16, fp16, fp32 or FP8, or at "
                      "4 bits in AWQ, GPTQ or compressed-tensors");
}

std::string UnsupportedQuantization(const ConfigFields& top) {
  const absl::Status status = ReadAnyMethod(top).status();
  return absl::IsUnimplemented(status) ? std::string(status.message()) : "";
}

}  // namespace sfi
