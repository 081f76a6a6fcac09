pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8>=10.40)

sfi_library(sfi_model
  SOURCES checkpoint.cc config_fields.cc footprint.cc int4_tensor.cc joined_layer.cc key_bias.cc missing_features.cc
          model_config.cc model_weights.cc module_set.cc quantization_config.cc rotary.cc rotary_config.cc
          safetensors.cc sharding.cc tensor_binding.cc tensor_list.cc tensor_store.cc weight_tensor.cc
          families/experts.cc families/family.cc families/gemma.cc families/glm.cc families/gpt_oss.cc families/llama.cc
          families/mistral.cc families/phi3.cc families/qwen.cc families/qwen_hybrid.cc families/smollm3.cc
  PUBLIC sfi_common
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json PkgConfig::PCRE2)
