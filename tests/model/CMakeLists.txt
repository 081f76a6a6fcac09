sfi_test(model_test SOURCES checkpoint_test.cc model_config_test.cc LIBRARIES sfi_model)
