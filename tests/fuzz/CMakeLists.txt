find_package(ICU REQUIRED COMPONENTS uc)

sfi_library(sfi_fuzz_targets
  SOURCES reply_target.cc safetensors_target.cc template_targets.cc tokenizer_targets.cc
  PUBLIC sfi_common
  PRIVATE sfi_model sfi_parse sfi_text ICU::uc)
sfi_library(sfi_fuzzer_entry SOURCES fuzzer.cc PUBLIC sfi_fuzz_targets)
set_source_files_properties(replay_test.cc PROPERTIES COMPILE_DEFINITIONS "SFI_FUZZ_DIR=\"${CMAKE_CURRENT_SOURCE_DIR}\"")

if(SFI_SANITIZER)
  sfi_test(fuzz_test SOURCES replay_test.cc LIBRARIES sfi_fuzz_targets)
else()
  # Only instrumented builds need these, but clang-tidy takes its commands from this one.
  sfi_test_program(fuzz_test SOURCES replay_test.cc LIBRARIES sfi_fuzz_targets GTest::gtest_main)
  set_target_properties(fuzz_test sfi_fuzz_targets PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
set_target_properties(sfi_fuzzer_entry PROPERTIES EXCLUDE_FROM_ALL ON)

if(SFI_SANITIZER STREQUAL "fuzzer")
  sfi_test_program(fuzzer SOURCES $<TARGET_OBJECTS:sfi_fuzzer_entry> LIBRARIES sfi_fuzz_targets)
  target_link_options(fuzzer PRIVATE -fsanitize=fuzzer)
endif()
