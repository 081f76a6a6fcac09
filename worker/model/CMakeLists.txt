sfi_library(sfi_model
  SOURCES checkpoint.cc model_config.cc model_weights.cc rotary.cc safetensors.cc
  PUBLIC sfi_common
  PRIVATE absl::cleanup nlohmann_json::nlohmann_json)
