#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/config_fields.h"
#include "worker/model/model_config.h"

namespace sfi {

// What sets one architecture apart from Llama. To add one, write a file like phi3.cc and list it in family.cc.
struct Family {
  const char* architecture;  // in `architectures` of config.json
  const char* model_type;
  const char* defaults = "{}";  // JSON with transformers' values for keys that a config.json may leave out
  LayerSpec layer;              // what every layer is, until the config says otherwise
  bool partial_rotary = false;  // whether transformers heeds partial_rotary_factor for it
  // Reads the family's own keys, once the common ones have filled in `config`. May be null.
  absl::Status (*describe)(const ConfigFields& top, ModelConfig& config) = nullptr;
};

extern const Family kGemma3, kGemma4, kGemma4Unified, kGlm4Moe, kGptOss, kLlama, kMinistral3, kMistral, kPhi3, kQwen2,
    kQwen3, kQwen3Moe, kQwen3Next, kQwen35, kQwen35Moe, kSmolLm3;

// An architecture that holds a text model beside encoders of images or sound. Only the text model is served, and its
// config is the member text_config.
struct Multimodal {
  const char* architecture;
  const char* model_type;
  const char* text_model_type;  // if text_config names none
  bool ties_embeddings;         // the default of the outer tie_word_embeddings
  std::vector<TensorPrefixes> tensor_prefixes;
  std::vector<std::string> unused_prefixes;
};

extern const Multimodal kGemma3Vision, kGemma4Vision, kGemma4UnifiedVision, kMistral3, kQwen35Vision, kQwen35MoeVision;

inline constexpr char kTextConfig[] = "text_config";

struct Architecture {
  const Family* family;
  const Multimodal* multimodal = nullptr;  // null if the checkpoint is a text model alone
};

// What a config.json names. The error says which are supported.
absl::StatusOr<Architecture> FindArchitecture(const ConfigFields& top);

}  // namespace sfi
