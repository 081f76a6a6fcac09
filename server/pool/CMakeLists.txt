sfi_library(sfi_pool
  SOURCES log_relay.cc request_table.cc worker_pool.cc worker_process.cc
  PUBLIC sfi_common sfi_metrics sfi_wire
  PRIVATE sfi_dispatch spdlog::spdlog Threads::Threads)
