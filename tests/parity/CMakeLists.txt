sfi_test_program(parity_probe
  SOURCES parity_probe.cc selection_probe_cpu.cc
  LIBRARIES sfi_test_driver sfi_kernels_cpu nlohmann_json::nlohmann_json)
if(TARGET sfi_cuda)
  target_sources(parity_probe PRIVATE selection_probe_cuda.cc)
  target_link_libraries(parity_probe PRIVATE sfi_cuda_scene)
  target_compile_definitions(parity_probe PRIVATE SFI_WITH_CUDA_SELECTION_PROBE)
endif()
