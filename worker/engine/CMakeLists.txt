sfi_library(sfi_engine SOURCES engine.cc PUBLIC sfi_grammar sfi_sched Threads::Threads)
