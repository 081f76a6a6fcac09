sfi_library(sfi_rpc
  SOURCES device_choice.cc model_fit.cc server_link.cc
  PUBLIC sfi_engine sfi_model sfi_wire absl::synchronization absl::time
  PRIVATE sfi_cpu)

add_executable(sfi-worker main.cc)
target_link_libraries(sfi-worker PRIVATE sfi_rpc sfi_model sfi_cpu spdlog::spdlog)
if(TARGET sfi_cuda)
  target_link_libraries(sfi-worker PRIVATE sfi_cuda)
endif()
