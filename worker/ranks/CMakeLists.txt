sfi_library(sfi_ranks SOURCES rank_group.cc thread_collective.cc PUBLIC sfi_model sfi_step PRIVATE absl::function_ref Threads::Threads)
