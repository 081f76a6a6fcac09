sfi_library(sfi_dispatch SOURCES admission.cc worker_choice.cc PUBLIC sfi_common)
