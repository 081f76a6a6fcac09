sfi_library(sfi_sched SOURCES admission.cc planning.cc scheduler.cc sequence.cc PUBLIC sfi_kv sfi_step)
