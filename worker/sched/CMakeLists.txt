sfi_library(sfi_sched SOURCES admission.cc fairness.cc planning.cc scheduler.cc sequence.cc PUBLIC sfi_kv sfi_step)
