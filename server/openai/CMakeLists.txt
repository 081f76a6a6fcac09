sfi_library(sfi_openai
  SOURCES constraints.cc replies.cc requests.cc routes.cc
  PUBLIC sfi_core sfi_http
  PRIVATE spdlog::spdlog)
