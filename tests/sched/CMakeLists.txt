sfi_library(sfi_sched_harness SOURCES fake_executor.cc harness.cc PUBLIC sfi_sched)
sfi_test(sched_test
  SOURCES drafting_test.cc eviction_test.cc kv_cache_test.cc scheduler_test.cc simulation_test.cc
          sparse_prefill_test.cc steady_streams_test.cc
  LIBRARIES sfi_sched_harness)
