sfi_library(sfi_cpu
  SOURCES cpu_executor.cc cpu_limits.cc cpu_weights.cc forward_mixers.cc forward_pass.cc mixture.cc mlp.cc
          rank_selection.cc slot.cc
  PUBLIC sfi_model sfi_ranks sfi_step
  PRIVATE sfi_kernels_cpu)
