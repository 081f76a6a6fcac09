sfi_test(model_test
  SOURCES checkpoint_test.cc int4_tensor_test.cc model_config_test.cc model_fit_test.cc quantization_config_test.cc
  LIBRARIES sfi_fit sfi_hub sfi_model nlohmann_json::nlohmann_json)
