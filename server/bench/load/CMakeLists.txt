find_package(CURL 7.85 REQUIRED)

sfi_library(sfi_bench_load
  SOURCES chat_stream.cc driver.cc figures.cc grpc_client.cc http_client.cc report.cc script.cc
  PUBLIC sfi_common
  PRIVATE sfi_client sfi_hub absl::synchronization CURL::libcurl nlohmann_json::nlohmann_json)
# The time goes to system calls, and the JSON library's templates are slow to optimize.
target_compile_options(sfi_bench_load PRIVATE "$<$<CONFIG:Release>:-O1>")
