sfi_library(sfi_client SOURCES grpc_connection.cc PUBLIC sfi_common sfi_proto)
