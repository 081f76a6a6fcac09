sfi_library(sfi_core
  SOURCES
    api_keys.cc caller.cc connection_table.cc frontend.cc generation_defaults.cc generation_stream.cc grammar.cc
    harmony_grammar.cc listener.cc output.cc reply_schemas.cc request_id.cc sampling_rules.cc served_model.cc
    task_queue.cc validation.cc
  PUBLIC sfi_common sfi_dispatch sfi_metrics sfi_parse sfi_pool sfi_text
  PRIVATE sfi_model sfi_schema spdlog::spdlog Threads::Threads)
