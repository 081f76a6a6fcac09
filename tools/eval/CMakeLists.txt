sfi_library(sfi_eval
  SOURCES
    cases.cc code_tasks.cc codebase.cc eval_command.cc evaluation.cc figures.cc lookup_tasks.cc matching.cc
    report.cc runner.cc tasks.cc tool_task.cc writer.cc
  PUBLIC sfi_cli sfi_code sfi_core
  PRIVATE sfi_report nlohmann_json::nlohmann_json absl::flat_hash_map spdlog::spdlog)
