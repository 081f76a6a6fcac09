sfi_library(sfi_grpc
  SOURCES conversions.cc grpc_server.cc inference_service.cc
  PUBLIC sfi_core
  PRIVATE sfi_proto gRPC::grpc++_reflection spdlog::spdlog)
target_compile_definitions(sfi_grpc PRIVATE SFI_VERSION="${PROJECT_VERSION}")
