if(NOT TARGET sfi_cuda_scene)
  return()
endif()

find_package(benchmark REQUIRED)
sfi_test_program(kernel_benchmarks SOURCES kernel_benchmarks.cc transfer_benchmarks.cc LIBRARIES sfi_cuda_scene benchmark::benchmark)
sfi_test_program(step_benchmarks SOURCES step_benchmarks.cc LIBRARIES sfi_cuda benchmark::benchmark_main)
