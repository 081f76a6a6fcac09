# The public API. Include it as "sfi/v1/inference.grpc.pb.h".
set(source "${CMAKE_CURRENT_SOURCE_DIR}/sfi/v1/inference.proto")
set(stem "${CMAKE_CURRENT_BINARY_DIR}/sfi/v1/inference")
add_custom_command(
  OUTPUT "${stem}.pb.cc" "${stem}.pb.h" "${stem}.grpc.pb.cc" "${stem}.grpc.pb.h"
  COMMAND protobuf::protoc "--proto_path=${CMAKE_CURRENT_SOURCE_DIR}" "--cpp_out=${CMAKE_CURRENT_BINARY_DIR}"
          "--grpc_out=${CMAKE_CURRENT_BINARY_DIR}" "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>"
          "${source}"
  DEPENDS "${source}"
  VERBATIM)

sfi_library(sfi_proto SOURCES "${stem}.pb.cc" "${stem}.grpc.pb.cc" PUBLIC protobuf::libprotobuf gRPC::grpc++)
target_include_directories(sfi_proto SYSTEM PUBLIC "${CMAKE_CURRENT_BINARY_DIR}")
