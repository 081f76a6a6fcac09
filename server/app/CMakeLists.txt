sfi_library(sfi_app
  SOURCES serve.cc wakeup.cc
  PUBLIC sfi_common
  PRIVATE sfi_core sfi_grpc sfi_http sfi_openai spdlog::spdlog)
