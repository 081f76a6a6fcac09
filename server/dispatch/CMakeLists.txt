sfi_library(sfi_dispatch SOURCES admission.cc fair_share.cc prefix_memory.cc worker_choice.cc PUBLIC sfi_common)
