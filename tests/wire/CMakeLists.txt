sfi_test(wire_test SOURCES channel_test.cc LIBRARIES sfi_wire Threads::Threads)
