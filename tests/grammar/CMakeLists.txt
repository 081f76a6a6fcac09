sfi_test(grammar_test SOURCES follower_test.cc grammar_test.cc LIBRARIES sfi_cpu sfi_engine sfi_model xgrammar)
target_compile_definitions(grammar_test PRIVATE SFI_WORKER="$<TARGET_FILE:sfi-worker>")
add_dependencies(grammar_test sfi-worker)
