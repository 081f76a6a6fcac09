sfi_library(sfi_test_driver SOURCES driver.cc PUBLIC sfi_cpu)
if(TARGET sfi_cuda)
  target_sources(sfi_test_driver PRIVATE shared_gpu_links.cc)
  target_link_libraries(sfi_test_driver PUBLIC sfi_cuda)
  target_compile_definitions(sfi_test_driver PUBLIC SFI_WITH_CUDA)
endif()

sfi_test(executor_test
  SOURCES contract_test.cc equivalence_test.cc exact_test.cc executor_test.cc experts_and_quantisation_test.cc
          layer_batch_test.cc mask_test.cc ranks_test.cc sampling_test.cc sparse_prefill_test.cc
  LIBRARIES sfi_kernels_cpu sfi_test_driver)
sfi_test(cpu_test
  SOURCES cpu_kernels_test.cc cpu_limits_test.cc fp8_test.cc rank_group_test.cc sparse_attention_test.cc
  LIBRARIES sfi_cpu sfi_kernels_cpu hwy::hwy)
