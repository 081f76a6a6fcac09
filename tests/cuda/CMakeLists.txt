if(NOT TARGET sfi_cuda)
  return()
endif()

sfi_library(sfi_cuda_scene SOURCES scene.cc PUBLIC sfi_cuda)
sfi_test(cuda_test
  SOURCES attention_test.cc expert_matmul_test.cc grouped_matmul_test.cc matmul_test.cc memory_test.cc routing_test.cc
          host_tier_test.cc prefill_split_test.cc sparse_prefill_test.cc
  LIBRARIES sfi_cuda_scene sfi_fit)
