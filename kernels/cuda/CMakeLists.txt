if(NOT SFI_CUDA)
  return()
endif()

# FlashInfer's code is not held to our warnings, so these targets do without sfi_options.
function(sfi_flashinfer_library name gencode)
  add_library(${name} OBJECT ${ARGN})
  sfi_unbatch_cuda(${ARGN})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}" ${SFI_FLASHINFER_INCLUDES})
  target_compile_options(${name} PRIVATE ${gencode} --expt-relaxed-constexpr --use_fast_math -w)
  target_sources(sfi_kernels_cuda PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

sfi_library(sfi_kernels_cuda
  SOURCES begin_step.cu decode_attention.cu delta_decode.cu delta_prefill.cu echo.cu expert_matmul.cu
          grouped_matmul.cu hopper_grouped_matmul.cu medium_batch_matmul.cu memory_ops.cu page_swap.cu
          prefill_attention.cc prefill_choice.cu prefill_merge.cu prefill_split.cc prefill_tiles.cc resident_matmul.cu
          routing.cu runtime.cu sampler.cu selector.cu selector_evidence.cu selector_scores.cu selector_summary.cu
          selector_top_k.cu small_batch_matmul.cu token_ops.cu wide_attention.cu widen_pages.cu widen_weights.cu
          window_attention.cu
  PUBLIC sfi_kernels_common CUDA::cudart_static)
target_compile_options(sfi_kernels_cuda PUBLIC "$<$<COMPILE_LANGUAGE:CUDA>:${SFI_GENCODE};--expt-relaxed-constexpr>")
# Scores only rank candidates. Rotary angles and sampling noise need the exact functions.
set_property(SOURCE selector_evidence.cu selector_scores.cu selector_top_k.cu APPEND PROPERTY COMPILE_OPTIONS
  --use_fast_math)

sfi_flashinfer_library(sfi_portable_prefill "${SFI_GENCODE}"
  flashinfer/portable_prefill_64.cu flashinfer/portable_prefill_128.cu flashinfer/portable_prefill_256.cu
  flashinfer/portable_prefill_512.cu)
if("90a" IN_LIST SFI_CUDA_ARCHITECTURES)
  sfi_flashinfer_library(sfi_hopper_prefill "${SFI_HOPPER_GENCODE}"
    flashinfer/hopper_prefill_64.cu flashinfer/hopper_prefill_128.cu flashinfer/hopper_prefill_256.cu)
  target_include_directories(sfi_hopper_prefill PRIVATE ${SFI_AMENDED_EPILOGUE_INCLUDES})
  set_property(SOURCE medium_batch_matmul.cu prefill_attention.cc APPEND PROPERTY COMPILE_DEFINITIONS SFI_WITH_HOPPER)
endif()
