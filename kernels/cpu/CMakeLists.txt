find_package(hwy REQUIRED GLOBAL)

sfi_library(sfi_kernels_cpu
  SOURCES attention_kernel.cc delta_net.cc echo.cc kv_pool.cc matmul.cc packed_matrix.cc page_choice.cc
          paged_attention.cc sampler.cc selector.cc summary.cc thread_pool.cc vector_math.cc window_attention.cc
  PUBLIC sfi_base sfi_kernels_common absl::function_ref Threads::Threads
  PRIVATE hwy::hwy)
# Highway includes each file once for every instruction set.
set_target_properties(sfi_kernels_cpu PROPERTIES UNITY_BUILD OFF)
# The kernels keep vectors in arrays, which needs their width at compile time. SSSE3 is left to the scalar fallback.
target_compile_definitions(sfi_kernels_cpu PUBLIC
  "HWY_DISABLED_TARGETS=(HWY_SSSE3|HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
# For the plain loops beside the kernels, which -O2 leaves scalar.
target_compile_options(sfi_kernels_cpu PRIVATE "$<$<CONFIG:Release>:-O3>")
