if(NOT SFI_CUDA)
  return()
endif()

sfi_library(sfi_cuda
  SOURCES blas.cc cuda_executor.cc cuda_limits.cc decode_graphs.cc device_state.cc device_weights.cc forward_mixers.cc
          forward_pass.cc host_tier.cc nccl_links.cc pinned_pages.cc prefill_batch.cc projector.cc rank_exchanges.cc
          resources.cc step_runner.cc transfer_batch.cc weight_uploader.cc
  PUBLIC sfi_step sfi_model sfi_ranks sfi_kernels_cuda
  PRIVATE CUDA::cublas spdlog::spdlog ${CMAKE_DL_LIBS})
target_compile_definitions(sfi_cuda PUBLIC SFI_WITH_CUDA)
