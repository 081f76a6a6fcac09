sfi_test(eval_test SOURCES eval_test.cc LIBRARIES sfi_eval)
