#include "worker/model/model_weights.h"

#include <algorithm>

#include "kernels/common/sampling.h"
#include "worker/model/module_set.h"
#include "worker/model/tensor_list.h"

namespace sfi {
namespace {

// The lists of a multimodal checkpoint may name a module under any of its prefixes.
bool ListsTensor(const ModuleSet& modules, const ModelConfig& config, std::string_view tensor) {
  return std::ranges::any_of(config.tensor_prefixes, [&](const TensorPrefixes& prefixes) {
    return modules.Contains(prefixes.Apply(tensor.substr(0, tensor.rfind('.'))));
  });
}

}  // namespace

int64_t ModelWeights::Sum(const std::function<int64_t(const WeightTensor&)>& measure) const {
  int64_t total = 0;
  ForEachTensor(*this, [&](const WeightTensor& tensor, const TensorKind& /*kind*/) { total += measure(tensor); });
  return total;
}

ModelWeights RandomWeights(const ModelConfig& config) {
  const Quantization& quantization = config.quantization;
  const ModuleSet targets = ModuleSet::Of(quantization.targets).value();  // ReadQuantization has checked both
  const ModuleSet exempt = ModuleSet::Of(quantization.exempt).value();
  ModelWeights weights;
  uint64_t count = 0;
  for (const NamedTensor& named : ListTensors(config, weights)) {
    named.tensor->type = StoredType::kRandom;
    if (named.may_be_quantized && (quantization.targets.empty() || ListsTensor(targets, config, named.name)) &&
        !ListsTensor(exempt, config, named.name)) {
      named.tensor->type = quantization.scheme.is_int4() ? StoredType::kRandomInt4 : StoredType::kRandomFp8;
      named.tensor->scheme = quantization.scheme;
    }
    named.tensor->random_key = MixBits(++count);
    named.tensor->addend = named.is_gain ? 1.0F : 0.0F;
  }
  return weights;
}

}  // namespace sfi
