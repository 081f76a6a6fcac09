set(generated "${CMAKE_CURRENT_BINARY_DIR}/generated")
set(schema "${PROJECT_SOURCE_DIR}/proto/sfi/worker/v1/worker.proto")
set(stem "${generated}/sfi/worker/v1/worker.pb")
file(MAKE_DIRECTORY "${generated}")
add_custom_command(
  OUTPUT "${stem}.cc" "${stem}.h"
  COMMAND protobuf::protoc "--proto_path=${PROJECT_SOURCE_DIR}/proto" "--cpp_out=${generated}" "${schema}"
  DEPENDS "${schema}"
  VERBATIM)

sfi_library(sfi_wire SOURCES channel.cc decode.cc encode.cc "${stem}.cc" PUBLIC sfi_common PRIVATE protobuf::libprotobuf)
target_include_directories(sfi_wire SYSTEM PRIVATE "${generated}")
