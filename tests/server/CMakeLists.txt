sfi_test_program(scripted_worker SOURCES scripted_worker.cc LIBRARIES sfi_wire)

sfi_test(server_test
  SOURCES dispatch_test.cc frontend_test.cc output_test.cc toy_model.cc validation_test.cc
  LIBRARIES sfi_core)
add_dependencies(server_test scripted_worker)
