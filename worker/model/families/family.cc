#include "worker/model/families/family.h"

#include <array>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/status_macros.h"

namespace sfi {
namespace {

constexpr std::array kFamilies = {&kGemma3,     &kGemma4,  &kGemma4Unified, &kGlm4Moe, &kGptOss, &kLlama,
                                  &kMinistral3, &kMistral, &kPhi3,          &kQwen2,   &kQwen3,  &kQwen3Moe,
                                  &kQwen3Next,  &kQwen35,  &kQwen35Moe,     &kSmolLm3};
constexpr std::array kMultimodals = {&kGemma3Vision, &kGemma4Vision, &kGemma4UnifiedVision,
                                     &kMistral3,     &kQwen35Vision, &kQwen35MoeVision};

// `model` is the config of the text model.
absl::StatusOr<const Family*> FindFamily(const std::string& name, const ConfigFields& model) {
  const Family* found = nullptr;
  std::vector<std::string> with_experts;
  std::vector<std::string> supported;
  for (const Family* family : kFamilies) {
    if (name == family->architecture || name == family->model_type) found = family;
    if (family->layer.has_experts) with_experts.emplace_back(family->architecture);
    supported.emplace_back(family->architecture);
  }
  if (found == nullptr) {
    for (const Multimodal* multimodal : kMultimodals) supported.emplace_back(multimodal->architecture);
    return RefuseConfig("the architecture ", name, " is not supported; these are: ", absl::StrJoin(supported, ", "));
  }
  for (const char* key : {"num_experts", "num_local_experts", "n_routed_experts"}) {
    if (found->layer.has_experts || !model.Has(key)) continue;
    return RefuseConfig(name, " is a mixture of experts (", key, "), and of those only ",
                        absl::StrJoin(with_experts, ", "), " are supported");
  }
  return found;
}

}  // namespace

absl::StatusOr<Architecture> FindArchitecture(const ConfigFields& top) {
  SFI_ASSIGN_OR_RETURN(std::string name, top.Text("model_type", ""));
  const nlohmann::json* listed = top.Find("architectures");
  if (listed != nullptr && listed->is_array() && !listed->empty() && listed->front().is_string()) {
    name = listed->front().get<std::string>();
  }
  if (name.empty()) return RefuseConfig("architectures is missing");

  for (const Multimodal* multimodal : kMultimodals) {
    if (name != multimodal->architecture && name != multimodal->model_type) continue;
    SFI_ASSIGN_OR_RETURN(const ConfigFields text, top.Object(kTextConfig));
    if (text.empty()) return RefuseConfig(kTextConfig, " is missing");
    SFI_ASSIGN_OR_RETURN(const std::string type, text.Text("model_type", multimodal->text_model_type));
    SFI_ASSIGN_OR_RETURN(const Family* family, FindFamily(type, text));
    return Architecture{family, multimodal};
  }
  SFI_ASSIGN_OR_RETURN(const Family* family, FindFamily(name, top));
  return Architecture{family};
}

}  // namespace sfi
