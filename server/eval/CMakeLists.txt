sfi_library(sfi_eval
  SOURCES cases.cc evaluation.cc figures.cc report.cc runner.cc tasks.cc
  PUBLIC sfi_core
  PRIVATE nlohmann_json::nlohmann_json)
# The time goes to the worker, and the JSON library's templates are slow to optimize.
target_compile_options(sfi_eval PRIVATE "$<$<CONFIG:Release>:-O1>")
