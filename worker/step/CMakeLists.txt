sfi_library(sfi_step SOURCES sizing.cc PUBLIC sfi_common)
