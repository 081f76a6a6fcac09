sfi_test(engine_test SOURCES engine_test.cc server_link_test.cc LIBRARIES sfi_rpc sfi_sched_harness)
